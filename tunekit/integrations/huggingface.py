"""Run a Hugging Face `Trainer` as a trial. Every private name of the Trainer's that this takes is used here alone."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.framework_loop import FrameworkLoop

try:
    from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState
    from transformers.utils import is_torch_greater_or_equal
except ImportError as error:
    raise TunekitError(
        f"HuggingFaceCallback needs transformers ({error}); install 'transformers>=4.57' and 'accelerate>=1.3'"
    ) from error

_CAN_RESUME = is_torch_greater_or_equal("2.6")  # With an older one, transformers refuses to load an optimizer.


class HuggingFaceCallback(TrainerCallback):
    """Reports what the Trainer logs and evaluates, checkpoints, resumes, and ends `train` when the trial is over.

    Add it with `trainer.add_callback(tunekit.HuggingFaceCallback(trainer))`. It needs the Trainer itself,
    because by the first event that a callback gets, the step to start from has been chosen.
    """

    def __init__(self, trainer: Trainer | None = None) -> None:
        if not isinstance(trainer, Trainer):
            raise TunekitError(
                "the callback needs its Trainer; write trainer.add_callback(tunekit.HuggingFaceCallback(trainer))"
            )
        self._trainer = trainer
        self._loop = FrameworkLoop(self._save)
        self._logs: dict[str, Any] = {}
        self._evaluation: dict[str, Any] = {}
        self._first_step = self._logged_step = 0
        self._evaluated_step: int | None = None
        self._saved_state: TrainerState | None = None
        self._is_ending_epoch = self._is_training = False
        self._train, trainer.train = trainer.train, self._train_or_resume
        # No event follows a step's evaluation, so reports are made from the method that runs it.
        self._wrap_up, trainer._maybe_log_save_evaluate = trainer._maybe_log_save_evaluate, self._wrap_up_and_report

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        loop, setting = self._loop, "max_steps" if args.max_steps > 0 else "num_train_epochs"
        loop.count_from(state.global_step)
        if loop.resumed_from:
            state.compute_steps(args, state.max_steps)
        elif not loop.checkpointer.settings.as_built:
            loop.note_settings([self._trainer.optimizer, self._trainer.lr_scheduler])
        if loop.goes_on and loop.axis.unit == "step":
            loop.warn_if_shorter(setting, state.max_steps)
        elif loop.goes_on:
            loop.warn_if_shorter(setting, state.num_train_epochs if args.max_steps > 0 else args.num_train_epochs)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._evaluation and not self._loop.position:  # From `eval_on_start`.
            self._loop.advance(state.global_step, 0, self._evaluation, can_restart=False)
        if self._saved_state:  # Only now, as `on_train_begin` and `eval_on_start` may change them.
            self._restore_callbacks(self._saved_state)
            state.best_metric, self._saved_state = self._saved_state.best_metric, None
        self._logs, self._evaluation = {}, {}
        self._first_step = self._logged_step = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        logs = {name: value for name, value in logs.items() if name != "epoch"}
        if "loss" in logs and state.global_step > self._logged_step and self._loop.axis.unit == "epoch":
            # The Trainer logs the mean since its last log; an epoch's loss is the mean since the epoch began.
            share = (state.global_step - self._logged_step) / (state.global_step - self._first_step)
            logs["loss"] = share * logs["loss"] + (1 - share) * self._logs.get("loss", 0.0)
            self._logged_step = state.global_step
        self._logs |= logs

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, Any], **_: Any
    ) -> None:
        if self._is_training:
            self._evaluated_step = state.global_step
            self._evaluation |= {name: value for name, value in metrics.items() if name != "epoch"}

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_training_stop |= self._loop.is_last(state.global_step)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_ending_epoch = True
        needs_a_score = self._loop.axis.unit == "epoch" or control.should_training_stop or args.eval_strategy == "no"
        if self._loop.goes_on and needs_a_score:
            control.should_log = True
            if args.eval_strategy != "epoch" and self._trainer.eval_dataset is not None:
                control.should_evaluate = self._evaluated_step != state.global_step

    def _train_or_resume(self, resume_from_checkpoint: str | bool | None = None, *others: Any, **named: Any) -> Any:
        trainer, loop = self._trainer, self._loop
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if loop.objective == "loss":
            trainer.args.logging_nan_inf_filter = False  # It would log a made-up loss for a diverged model.
        if trainer.args.max_steps <= 0 and not 0 <= trainer.args.num_train_epochs < math.inf:
            setattr(trainer.args, "max_steps" if loop.axis.unit == "step" else "num_train_epochs", loop.axis.end)
        loop.checkpointer.note_constants(lambda: [trainer.model])  # `model_init` replaces the model.
        loop.begin()
        if not _CAN_RESUME:
            loop.notice("old_torch", "a restart starts over, as a Trainer can only resume with torch 2.6 or newer")
        trainer._load_optimizer_and_scheduler = partial(self._load_optimizer, trainer._load_optimizer_and_scheduler)
        if loop.resumed_from:
            resume_from_checkpoint, trainer.args.ignore_data_skip = str(loop.resumed_from), False
            self._saved_state = TrainerState.load_from_json(loop.resumed_from / TRAINER_STATE_NAME)
            if loop.checkpointer.has_another_config:
                trainer.args.auto_find_batch_size = False  # It would take the checkpoint's.
                trainer._init_training_state = partial(self._keep_the_epoch, trainer._init_training_state)
            trainer._load_rng_state = lambda folder: loop.restore_random_state()
            if not loop.goes_on:  # `should_training_stop` is only read after a step.
                trainer._run_epoch = self._skip_epoch
        self._is_training = True
        output = self._train(resume_from_checkpoint, *others, **named)
        self._is_training = False
        loop.end()
        return output

    def _load_optimizer(self, load: Any, checkpoint: str | None) -> None:
        self._loop.note_settings([self._trainer.optimizer, self._trainer.lr_scheduler])
        load(checkpoint)
        if self._loop.checkpointer.has_another_config and hasattr(self._trainer.lr_scheduler, "lr_lambdas"):
            self._trainer.lr_scheduler.last_epoch = self._trainer.state.global_step
        self._loop.checkpointer.apply_own_settings()

    def _keep_the_epoch(self, init_state: Any, max_steps: int, steps_per_epoch: int, *others: Any) -> Any:
        """The Trainer takes its epoch from its step, which under another batch size gives another epoch."""
        where, trainer = init_state(max_steps, steps_per_epoch, *others), self._trainer
        trainer.state.train_batch_size = trainer._train_batch_size
        if self._loop.axis.unit == "step":
            return where
        trainer.state.global_step = round(trainer.state.epoch * steps_per_epoch)
        epochs, steps = divmod(trainer.state.global_step, steps_per_epoch)
        return epochs, steps * trainer.args.gradient_accumulation_steps

    def _restore_callbacks(self, saved: TrainerState) -> None:
        """In place. The Trainer's own way replaces them, and gives them the checkpoint's arguments under any config."""
        states = {name: each if isinstance(each, list) else [each] for name, each in saved.stateful_callbacks.items()}
        for callback in self._trainer.callback_handler.callbacks:
            if states.get(name := type(callback).__name__):
                state = states[name].pop(0)
                arguments = {} if self._loop.checkpointer.has_another_config else state.get("args", {})
                kept = {key: value for key, value in arguments.items() if key in vars(callback)}
                for key, value in (kept | state.get("attributes", {})).items():
                    setattr(callback, key, value)

    def _skip_epoch(self, **_: Any) -> None:
        self._trainer.control.should_training_stop = True

    def _wrap_up_and_report(self, *arguments: Any, **named: Any) -> None:
        self._wrap_up(*arguments, **named)
        loop, state, control = self._loop, self._trainer.state, self._trainer.control
        part, is_end = state.epoch % 1, self._is_ending_epoch
        if not is_end and (not part or control.should_training_stop or control.should_epoch_stop):
            return  # The epoch's own evaluation follows, at the same step.
        is_per_step = loop.axis.unit == "step"
        metrics = self._logs if is_end or is_per_step else self._evaluation
        self._logs = {name: value for name, value in self._logs.items() if name not in metrics}
        self._evaluation, self._is_ending_epoch = {}, False
        # A restart in mid-epoch would lose the beginning of the epoch's mean loss.
        can_restart = _CAN_RESUME and (is_end or is_per_step or loop.objective != "loss")
        is_whole = is_end and not (part and control.should_training_stop)
        stops = control.should_training_stop and state.global_step < state.max_steps
        loop.advance(state.global_step, 1 if is_whole else part, metrics, can_restart, stops)
        control.should_training_stop |= not loop.goes_on

    def _save(self, folder: Path) -> None:
        """A checkpoint of the Trainer's own kind, less the random state, which the trial saves."""
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with ExitStack() as undo:
            if isinstance(model, PreTrainedModel):
                # By default some models, such as ViT, save weights under older names, which a resuming Trainer skips.
                model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
                undo.callback(delattr, model, "save_pretrained")
            elif not hasattr(model, "peft_config"):
                undo.enter_context(model.register_state_dict_post_hook(_untie))
            trainer.save_model(str(folder), _internal_call=True)  # Or it would be pushed to the Hub.
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        stateful = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        state = replace(trainer.state, stateful_callbacks=[*stateful, TrainerControl()])
        state.save_to_json(folder / TRAINER_STATE_NAME)


def _untie(model: Any, weights: dict[str, Any], *_: Any) -> None:
    """safetensors refuses tensors that share memory, or are not contiguous."""
    seen = set()
    for name, tensor in weights.items():
        memory = tensor.untyped_storage().data_ptr()
        weights[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
