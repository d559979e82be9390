"""The names that the manual's Python examples may assume, as small as they can be."""

from functools import cache
from pkgutil import resolve_name

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import tunekit

_ELSEWHERE = {
    "DistributedDataParallel": "torch.nn.parallel:DistributedDataParallel",
    "Trainer": "transformers:Trainer",
    "TrainingArguments": "transformers:TrainingArguments",
    "lightning": "lightning",
    "mlflow": "mlflow",
    "nn": "torch.nn",
    "os": "os",
}
INPUTS, LABELS = torch.arange(32.0).sin().reshape(8, 4), torch.arange(8) % 2

features, targets = INPUTS.numpy(), LABELS.float().numpy()
training_set = validation_set = list(zip(INPUTS, LABELS, strict=True))
train_set = val_set = [{"inputs": inputs, "labels": label} for inputs, label in training_set]
loader = train_loader = val_loader = DataLoader(train_set, batch_size=4)


def make_model(hidden):
    return torch.nn.Sequential(torch.nn.Linear(4, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 2))


Network = make_model


def load_pretrained():
    return make_model(8)


def fit_one_epoch(model, optimizer):
    optimizer.zero_grad()
    cross_entropy(model(INPUTS), LABELS).backward()
    optimizer.step()


def evaluate(model, test=False):
    with torch.no_grad():
        return cross_entropy(model(INPUTS), LABELS)


def loss_of(batch):
    return _model()(**batch)["loss"]


@cache
def _model():
    """For an example that is given its model: one that suits a plain loop, Lightning and Hugging Face alike."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = make_model(8)

        def forward(self, inputs, labels=None):
            logits = self.network(inputs)
            return logits if labels is None else {"loss": cross_entropy(logits, labels), "logits": logits}

        def training_step(self, batch, index):
            return loss_of(batch)

        def validation_step(self, batch, index):
            self.log("val_loss", loss_of(batch), batch_size=len(batch["labels"]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Model()


def __getattr__(name):
    """What is slow to import or exists only in a trial."""
    if name == "trial":
        return tunekit.current_trial()
    if name == "model":
        return _model()
    if name == "optimizer":
        return _model().configure_optimizers()
    if name in _ELSEWHERE:
        return resolve_name(_ELSEWHERE[name])
    raise AttributeError(f"an example assumes `{name}`; define it there, or in {__file__}")
