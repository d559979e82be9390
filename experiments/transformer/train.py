"""A small Transformer in the managed loop. It reads a handwritten digit as 16 patches of 2 x 2 pixels."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import tunekit


def load_splits():
    """60% to train on, 20% to choose by, and 20% that the search never sees."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    patches = nn.functional.unfold(images.view(-1, 1, 8, 8), kernel_size=2, stride=2).transpose(1, 2)
    train, rest = train_test_split(range(len(labels)), test_size=0.4, stratify=labels, random_state=0)
    validation, test = train_test_split(rest, test_size=0.5, stratify=labels[rest], random_state=0)
    return [StackDataset(patches=patches[rows], label=labels[rows]) for rows in (train, validation, test)]


class PatchTransformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["width"]
        self.embed = nn.Linear(4, width)
        self.positions = nn.Parameter(0.5 * torch.randn(16, width))
        layers = [
            nn.TransformerEncoderLayer(width, 4, 2 * width, config["dropout"], batch_first=True, norm_first=True)
            for _ in range(config["layers"])
        ]
        self.encoder = nn.Sequential(*layers, nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, patches):
        return self.head(self.encoder(self.embed(patches) + self.positions).mean(1))


class Digits(tunekit.TorchTrainable):
    clip_norm = 1.0
    required_keys = ("patches", "label")

    def setup(self):
        self.accumulate = self.config["accumulate"]
        self.training, self.validation, _ = load_splits()

    def make_model(self):
        return PatchTransformer(self.config)

    def make_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, self.config["lr"], total_steps=steps, pct_start=0.1)

    def train_data(self):
        return DataLoader(self.training, batch_size=64, shuffle=True)

    def val_data(self):
        return DataLoader(self.validation, batch_size=256)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch["patches"]), batch["label"])

    def validate(self, model, batch):
        logits, labels = model(batch["patches"]), batch["label"]
        return {
            "val_loss": nn.functional.cross_entropy(logits, labels),
            "val_accuracy": (logits.argmax(1) == labels).float().mean(),
        }
