"""The smallest Trainers, which show what they were given rather than learn."""

import os

import lightning.pytorch as lightning
import torch
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import tunekit

VALUES = torch.tensor([5.0, 1.0, 9.0, 3.0, 7.0])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(VALUES[torch.randperm(5)])


def crash(config, trial, step):
    if step == config.get("crash_after") and trial.attempt == 1:
        os._exit(1)


def lit(config, trial):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros((), dtype=torch.double))
            self.register_buffer("scales", torch.ones(2) * config.get("scale", 1))
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def on_train_epoch_start(self):
            self.rate = self.trainer.optimizers[0].param_groups[0]["lr"]

        def training_step(self, batch, index):
            crash(config, trial, self.global_step)
            self.seen += batch.sum() * self.global_step + torch.rand(())
            self.log("batch", batch.mean(), **config.get("log", {}))
            return self.weight.sum()

        def validation_step(self, batch, index):
            self.log_dict({"loss": self.seen, "rate": getattr(self, "rate", 0.0), "scales": self.scales.sum()})

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), config.get("lr", 0.1))
            length = getattr(self.trainer, config.get("length", "estimated_stepping_batches"))
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
            return [optimizer], [{"scheduler": schedule, "interval": "epoch" if "length" in config else "step"}]

    callbacks = [] if config.get("bare") else [tunekit.LightningCallback()]
    if "patience" in config:
        callbacks.append(lightning.callbacks.EarlyStopping("loss", patience=config["patience"]))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=callbacks, **quiet | {"max_epochs": -1} | config.get("trainer", {}))
    loader = {
        "in order": DataLoader(VALUES),
        "shuffled": DataLoader(VALUES, shuffle=True),
        "workers": DataLoader(VALUES, shuffle=True, num_workers=1),
        "generator": DataLoader(VALUES, shuffle=True, generator=torch.Generator().manual_seed(1)),
        "stream": DataLoader(Stream()),
        "no loader": VALUES.reshape(5, 1),
    }[config.get("data", "in order")]
    trainer.fit(Model(), loader, DataLoader(torch.zeros(1)))
    crash(config, trial, "fit")


class Tied(torch.nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.register_buffer("scales", torch.ones(2) * scale)
        self.embedding, self.head = torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.embedding(labels)), labels)}


def hugging_face(config, trial):
    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            crash(config, trial, state.global_step)

    usual = {"num_train_epochs": 8, "per_device_train_batch_size": 2, "learning_rate": 0.1, "eval_strategy": "epoch"}
    usual |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "metric_for_best_model": "loss"}
    rows = [{"labels": label} for label in range(4)]
    arguments = TrainingArguments(trial.dir, **usual | config.get("trainer", {}))
    callbacks = [EarlyStoppingCallback(config.get("patience", 100), early_stopping_threshold=100), Crash()]
    model = Tied(config.get("scale", 1))
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.add_callback(tunekit.HuggingFaceCallback(trainer))
    trainer.train()
    crash(config, trial, "fit")
    trial.report(decay=trainer.optimizer.param_groups[0]["weight_decay"], scales=model.scales.sum())
