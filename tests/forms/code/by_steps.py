"""Each form by steps: 16 steps with a score at every fourth. A pass has five batches, so a restart is in mid-pass."""

import json
import tempfile
from pathlib import Path

from visits import visit

import tunekit


def data():
    import torch

    return torch.linspace(-1, 1, 40).reshape(10, 4)


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(data(), batch_size=2, shuffle=True)


def make_model():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))


def error(model, inputs):
    return model(inputs).sub(inputs.sum(1, keepdim=True)).square().mean()


def loop(config, trial, spread=lambda model: model):
    import torch

    model = spread(make_model())
    loader = stateful_loader()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = (batch for _ in range(1000) for batch in loader)
    for step in trial.steps(model=model, optimizer=optimizer, loader=loader):
        visit(config, step, last_rank=trial.rank == trial.ranks - 1)
        loss = error(model, next(batches))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if trial.rank == 0:
            trial.report({"loss" if step % 4 == 0 else "train_loss": loss})


def ddp(config, trial):
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(trial.rank)
    loop(config, trial, torch.nn.parallel.DistributedDataParallel)
    torch.distributed.destroy_process_group()


def tune_function(config):
    from ray import tune

    checkpoint = tune.get_checkpoint()
    for step in range(json.loads(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 1, 1000):
        visit(config, step)
        if step % 4 == 0:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                tune.report({"loss": 1 / step, "step": step}, checkpoint=tune.Checkpoint.from_directory(folder))


class Managed(tunekit.TorchTrainable):
    validate_every = 4

    def make_model(self):
        return make_model()

    def make_schedule(self, optimizer, steps):
        import torch

        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return self.schedule

    def train_data(self):
        import torch

        return (
            stateful_loader() if self.config.get("stateful") else torch.utils.data.DataLoader(data(), 2, shuffle=True)
        )

    def val_data(self):
        return [data()]

    def loss(self, model, batch):
        visit(self.config, self.schedule.last_epoch + 1, last_rank=self.trial.rank == self.trial.ranks - 1)
        return error(model, batch)

    def validate(self, model, batch):
        return {"loss": error(model, batch)}


def lightning(config, trial):
    import lightning.pytorch as lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def training_step(self, batch, index):
            visit(config, self.global_step + 1)
            return error(self.net, batch)

        def validation_step(self, batch, index):
            self.log("loss", error(self.net, batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    usual = {"max_steps": 1000, "val_check_interval": 4, "check_val_every_n_epoch": None}
    trainer = lightning.Trainer(callbacks=[tunekit.LightningCallback()], **quiet | usual | config.get("trainer", {}))
    loader = stateful_loader()
    trainer.fit(Model(), loader, torch.utils.data.DataLoader(data(), batch_size=10))


def huggingface(config, trial):
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def forward(self, inputs, labels):
            if self.training:
                visit(config, trainer.state.global_step + 1)
            return {"loss": error(self.net, inputs)}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows * 1000)

    rows = [{"inputs": row, "labels": 0} for row in data()]
    usual = {"max_steps": 1000, "eval_strategy": "steps", "eval_steps": 4, "per_device_train_batch_size": 2}
    usual |= {"learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(trial.dir, **usual | config.get("trainer", {}))
    trainer = Trainer(Model(), arguments, train_dataset=Stream() if config.get("stream") else rows, eval_dataset=rows)
    trainer.add_callback(tunekit.HuggingFaceCallback(trainer))
    trainer.train()
