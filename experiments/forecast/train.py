"""An LSTM that forecasts Seattle's temperature six hours ahead, in a plain loop with the guards on."""

from copy import deepcopy
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from vega_datasets import local_data

HORIZON = 6
LONGEST_WINDOW = 48


class Windows(Dataset):
    """For each hour in `targets`: the window that ends HORIZON hours before it, and its temperature."""

    def __init__(self, series, targets, length):
        self.series, self.targets, self.length = series, targets, length

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        target = self.targets[index]
        end = target - HORIZON + 1
        return self.series[end - self.length : end], self.series[target]


def load_series():
    """Degrees Fahrenheit. The one hour that the clock change leaves out is interpolated."""
    hourly = local_data.seattle_temps().set_index("date")["temp"].asfreq("h").interpolate()
    return torch.tensor(hourly.to_numpy(), dtype=torch.float32)


def split_by_time(series, window):
    """70% to train on, 15% to choose by, and the last 15% to test. Every config gets the same targets."""
    edges = [LONGEST_WINDOW + HORIZON, int(0.7 * len(series)), int(0.85 * len(series)), len(series)]
    return [Windows(series, range(edges[part], edges[part + 1]), window) for part in range(3)]


class Forecaster(nn.Module):
    """It sees and predicts differences from the last reading, as the later seasons' levels are new to it."""

    def __init__(self, hidden, scale=5.0):
        super().__init__()
        self.lstm = nn.LSTM(1, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 1)
        self.scale = scale

    def forward(self, windows):
        last = windows[:, -1:]
        states, _ = self.lstm(((windows - last) / self.scale).unsqueeze(-1))
        return (last + self.scale * self.head(states[:, -1])).squeeze(-1)


def persistence(windows):
    return windows[:, -1]


def same_hour_yesterday(windows):
    return windows[:, HORIZON - 25]


def absolute_error(forecast, batch):
    windows, targets = batch
    return (forecast(windows) - targets).abs().mean()


@torch.no_grad()
def evaluate(forecast, split):
    return absolute_error(forecast, next(iter(DataLoader(split, len(split))))).item()


def train(config, trial):
    training, validation, test = split_by_time(load_series(), config["window"])
    loader = DataLoader(training, config["batch_size"], shuffle=True)
    model = Forecaster(config["hidden"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    guard = trial.guard(model, optimizer)
    best = {"error": float("inf"), "weights": {}}

    for _ in trial.epochs(model=model, optimizer=optimizer, best=best):
        for batch in guard.batches(loader):
            optimizer.zero_grad()
            guard.backward(partial(absolute_error, model), batch)
            optimizer.step()
        error = evaluate(model, validation)
        trial.report(val_mae=error)
        if error < best["error"]:
            best.update(error=error, weights=deepcopy(model.state_dict()))

    model.load_state_dict(best["weights"])
    trial.report(
        test_mae=evaluate(model, test),
        persistence_mae=evaluate(persistence, test),
        yesterday_mae=evaluate(same_hour_yesterday, test),
    )
