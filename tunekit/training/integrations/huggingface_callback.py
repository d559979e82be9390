"""Run a Hugging Face `Trainer` as a trial. Every private name of the Trainer's that this takes is used here alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunekit.spec.errors import TunekitError
from tunekit.training.integrations.framework_loop import FrameworkLoop

try:
    from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState
except ImportError as error:
    raise TunekitError(
        f"HuggingFaceCallback needs transformers ({error}); install 'transformers>=5' and 'accelerate>=1.3'"
    ) from error


class HuggingFaceCallback(TrainerCallback):
    """Reports what each epoch logs and evaluates, checkpoints, resumes, and ends `train` when the trial is over.

    Add it with `trainer.add_callback(tunekit.HuggingFaceCallback(trainer))`. It needs the Trainer itself,
    because by the first event that a callback gets, the epoch to start from has been chosen.
    """

    def __init__(self, trainer: Trainer | None = None) -> None:
        if not isinstance(trainer, Trainer):
            raise TunekitError(
                "the callback needs its Trainer; write trainer.add_callback(tunekit.HuggingFaceCallback(trainer))"
            )
        self._trainer = trainer
        self._loop = FrameworkLoop(self._save)
        self._metrics: dict[str, Any] = {}
        self._first_step = self._logged_step = 0
        self._evaluated_step: int | None = None
        self._is_first_epoch = True
        self._is_ending_epoch = False
        self._train, trainer.train = trainer.train, self._train_or_resume
        # No event follows an epoch's evaluation, so the epoch is ended from the method that runs it.
        self._wrap_up, trainer._maybe_log_save_evaluate = trainer._maybe_log_save_evaluate, self._wrap_up_and_report

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._is_first_epoch:
            self._is_first_epoch = False
            self._loop.restore_random_state()
        self._metrics = {}
        self._first_step = self._logged_step = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        logs = {name: value for name, value in logs.items() if name != "epoch"}
        if "loss" in logs and state.global_step > self._logged_step:
            # The Trainer logs the mean since its last log; an epoch's loss is the mean since the epoch began.
            share = (state.global_step - self._logged_step) / (state.global_step - self._first_step)
            logs["loss"] = share * logs["loss"] + (1 - share) * self._metrics.get("loss", 0.0)
            self._logged_step = state.global_step
        self._metrics |= logs

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._evaluated_step = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_ending_epoch = control.should_log = True
        # The score must be that of the weights which are saved with it.
        if args.eval_strategy != "epoch" and self._trainer.eval_dataset is not None:
            control.should_evaluate = self._evaluated_step != state.global_step

    def _train_or_resume(self, resume_from_checkpoint: str | bool | None = None, *others: Any, **named: Any) -> Any:
        trainer, loop = self._trainer, self._loop
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if trainer.args.max_steps <= 0:
            loop.warn_if_shorter("num_train_epochs", trainer.args.num_train_epochs)
        if loop.objective == "loss":
            trainer.args.logging_nan_inf_filter = False  # It would log a made-up loss for a diverged model.
        has_epochs_left = loop.begin()
        if loop.resumed_from:
            resume_from_checkpoint = str(loop.resumed_from)
            if not has_epochs_left:  # `should_training_stop` is only read after a step.
                state = TrainerState.load_from_json(loop.resumed_from / TRAINER_STATE_NAME)
                trainer.args.max_steps = state.global_step
        output = self._train(resume_from_checkpoint, *others, **named)
        loop.end()
        return output

    def _wrap_up_and_report(self, *arguments: Any, **named: Any) -> None:
        self._wrap_up(*arguments, **named)
        if self._is_ending_epoch:
            self._is_ending_epoch = False
            if not self._loop.end_epoch(self._metrics):
                self._trainer.control.should_training_stop = True

    def _save(self, folder: Path) -> None:
        """A checkpoint of the Trainer's own kind, less the random state, which the trial saves."""
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if isinstance(model, PreTrainedModel):
            # By default some models, such as ViT, save weights under older names, which a resuming Trainer skips.
            model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
        try:
            trainer.save_model(str(folder), _internal_call=True)  # Or it would be pushed to the Hub.
        finally:
            vars(model).pop("save_pretrained", None)
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        stateful = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        state = replace(trainer.state, stateful_callbacks=[*stateful, TrainerControl()])
        state.save_to_json(folder / TRAINER_STATE_NAME)
