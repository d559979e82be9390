"""Shuffling, dropout, momentum and a plateau schedule: all that a resume could get wrong shows in the loss."""

from pathlib import Path

import lightning.pytorch as lightning
import torch
from visits import visit

import tunekit

INPUTS = torch.linspace(-1, 1, 40).reshape(10, 4)


class Model(lightning.LightningModule):
    def __init__(self, config, unsafe_hyperparameter=Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def error(self, inputs):
        return self.net(inputs).sub(inputs.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, index):
        if index == 1:
            visit(self.hparams.config, self.current_epoch + 1, last_rank=self.trainer.is_global_zero)
        return self.error(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.error(batch))

    def on_train_epoch_end(self):
        self.log("steps", float(self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        # The steps only rise, so this halves the rate after every epoch but the first.
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "steps"}}


def train(config, trial):
    model = Model(config)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    # As the steps only rise, this stops `fit` after 1 + patience epochs.
    stopper = lightning.callbacks.EarlyStopping("steps", patience=config.get("patience", 100))
    trainer = lightning.Trainer(
        default_root_dir=trial.dir,
        accelerator="cpu",
        callbacks=[tunekit.LightningCallback(), stopper],
        **quiet | {"max_epochs": -1} | config.get("trainer", {}),
    )
    loader = torch.utils.data.DataLoader
    loaders = loader(INPUTS, batch_size=2, shuffle=True), loader(INPUTS, batch_size=10)
    trainer.fit(model, *loaders, ckpt_path=config.get("start"))
    trial.report(steps=trainer.global_step)
