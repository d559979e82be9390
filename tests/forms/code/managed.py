import torch
from torch.utils.data import DataLoader
from visits import visit

import tunekit


class Managed(tunekit.TorchTrainable):
    """It shuffles, drops out, scales and follows a schedule, so a resume that forgets any of them shows."""

    precision = "fp16"
    clip_norm = 1.0
    accumulate = 2

    def make_model(self):
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def make_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def train_data(self):
        rows = torch.randn(40, 4)[self.trial.rank :: self.trial.ranks]
        return DataLoader(rows, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(0))

    def val_data(self):
        return [torch.ones(2, 4)]

    def loss(self, model, batch):
        return model(batch).float().sub(1).square().mean()

    def validate(self, model, batch):
        visit(self.config, self.epoch, last_rank=self.trial.rank == self.trial.ranks - 1)
        return {"loss": self.loss(model, batch)}
