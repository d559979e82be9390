"""Write Lightning's own kind of checkpoint into a trial's, and load it again.

The file holds only what `torch.load(weights_only=True)` accepts, so that loading it runs no code.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.lightning.data_order import is_mid_epoch
from tunekit.training.current import current_session
from tunekit.training.state.framework_weights import LIGHTNING
from tunekit.training.state.objects import load_objects, states_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def save(trainer: "Trainer", folder: Path) -> None:
    """Write the Trainer's checkpoint into the folder. Every rank takes part in making it, and rank 0 writes it."""
    if not is_mid_epoch(trainer):
        # Reset the batch counter as the next epoch would, or a Trainer with `max_steps` skips that epoch on resume.
        trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    _drop_unsafe_hyperparameters(checkpoint)
    if trainer.is_global_zero:
        objects = {LIGHTNING: checkpoint}
        current_session().checkpointer.write_now_or_later(folder, states_of(objects), objects)


def load(trainer: "Trainer", folder: Path) -> list[Any]:
    """Do what `fit(ckpt_path=...)` has done by the start of `fit`. Lightning then restores the optimizers and loops.

    The states of the loaders are held back from Lightning and returned, as `data_order` restores them.
    """
    connector = trainer._checkpoint_connector
    checkpoint: dict[str, Any] = {}
    connector._loaded_checkpoint = checkpoint
    load_objects(folder, {LIGHTNING: checkpoint})
    loader_states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
    connector.restore_model()
    connector.restore_datamodule()
    _keep_the_checkpoint_folders(trainer, checkpoint)
    connector.restore_callbacks()
    return loader_states


def _keep_the_checkpoint_folders(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Give each `ModelCheckpoint` its earlier folder. In a logger's next `version_N`, it would forget its best."""
    states = checkpoint.get("callbacks", {})
    for callback in trainer.checkpoint_callbacks:
        earlier_folder = states.get(callback.state_key, {}).get("dirpath")
        if earlier_folder:
            callback.dirpath = earlier_folder


def _drop_unsafe_hyperparameters(checkpoint: dict[str, Any]) -> None:
    """Leave out the hyperparameters that could not be loaded safely. Resuming does not need them."""
    for prefix in ("", "datamodule_"):
        checkpoint.pop(f"{prefix}hparams_type", None)
        key = f"{prefix}hyper_parameters"
        given = checkpoint.pop(key, None)
        if given:
            checkpoint[key] = {name: value for name, value in given.items() if _can_be_saved(value)}


def _can_be_saved(value: object) -> bool:
    """Tell whether a hyperparameter can stay in a checkpoint that loads without running code, by converting it."""
    try:
        states_of({"value": [value]})
    except TunekitError:
        return False
    return True
