import torch
from model import Model

VERSION = 0


def train(config, trial):
    model = Model(config, trial.seed, trial.dir, VERSION, lambda: trial.length)
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    # A state of over 16 MB is saved in the background.
    net.register_buffer("ballast", torch.zeros(4_300_000 if "large state" in model.habits else 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4, shuffle=True)
    for position in trial.epochs(state=model.state, net=net, optimizer=optimizer, schedule=schedule):
        for rows in loader:
            optimizer.zero_grad()
            error = (net(rows) - rows.sum(1, keepdim=True)).square().mean()
            error.backward()
            optimizer.step()
        trial.report(loss=model.train(position, error.tanh().item() / 10), cost=model.cost)
        schedule.step()
        if position == model.stops_at:
            break
    model.finish()
    trial.report(turns=len(model.state["turns"]))
