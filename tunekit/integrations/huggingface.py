"""Run a Hugging Face `Trainer` as a trial. Every private name of the Trainer's that this takes is used here alone.

A callback's events are not enough for that. So the callback also wraps a few of the Trainer's methods: `train` to
resume from the trial's checkpoint, and the method that logs and evaluates to report right after it.
"""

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

_CAN_RESUME = is_torch_greater_or_equal("2.6")
"""With an older torch, transformers refuses to load an optimizer."""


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
        """What the Trainer has logged and tunekit has not yet reported. That includes its evaluations."""
        self._evaluation: dict[str, Any] = {}
        """The metrics of an evaluation that is not yet reported."""
        self._first_step_of_the_epoch = 0
        self._logged_step = 0
        self._evaluated_step: int | None = None
        self._restored_state: TrainerState | None = None
        """The checkpoint's `TrainerState`, until the first epoch begins."""
        self._is_training = False
        self._is_ending_epoch = False
        self._trainers_train = trainer.train
        trainer.train = self._train_or_resume
        # No event follows a step's evaluation, so reports are made from the method that runs it.
        self._trainers_log_and_evaluate = trainer._maybe_log_save_evaluate
        trainer._maybe_log_save_evaluate = self._log_evaluate_and_report

    # The Trainer's events

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Line the Trainer's steps up with the trial's, and warn if the Trainer is set to end sooner."""
        loop = self._loop
        loop.count_from(state.global_step)
        if loop.resumed_from:
            # The restored state has the checkpoint's intervals for logging and evaluation. This trial's own apply.
            state.compute_steps(args, state.max_steps)
        elif not loop.restart_state.settings.as_built:  # `_load_optimizer` has not noted them.
            loop.note_settings([self._trainer.optimizer, self._trainer.lr_scheduler])
        if loop.goes_on:
            setting = "max_steps" if args.max_steps > 0 else "num_train_epochs"
            loop.warn_if_shorter(setting, self._trainers_length(args, state))

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Start collecting this epoch's logs. Before the first, report a baseline and finish a restore."""
        has_a_baseline = self._evaluation and not self._loop.position  # It comes from `eval_on_start`.
        if has_a_baseline:
            self._loop.advance(state.global_step, 0, self._evaluation, can_restart=False)
        if self._restored_state:
            # This comes only now, as `on_train_begin` and `eval_on_start` may change what it restores.
            self._restore_callbacks(self._restored_state)
            state.best_metric = self._restored_state.best_metric
            self._restored_state = None
        self._logs, self._evaluation = {}, {}
        self._first_step_of_the_epoch = self._logged_step = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        """Collect what the Trainer logs, for the next report."""
        logs = _without_the_epoch(logs)
        if "loss" in logs and state.global_step > self._logged_step and self._loop.axis.unit == "epoch":
            # The Trainer logs the mean since its last log; an epoch's loss is the mean since the epoch began.
            share = (state.global_step - self._logged_step) / (state.global_step - self._first_step_of_the_epoch)
            logs["loss"] = share * logs["loss"] + (1 - share) * self._logs.get("loss", 0.0)
            self._logged_step = state.global_step
        self._logs |= logs

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, Any], **_: Any
    ) -> None:
        """Collect an evaluation for the next report. One that the code runs outside `train` is not reported."""
        if self._is_training:
            self._evaluated_step = state.global_step
            self._evaluation |= _without_the_epoch(metrics)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Stop the Trainer at the trial's last step, even if its own `max_steps` is higher."""
        if self._loop.is_last(state.global_step):
            control.should_training_stop = True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Have the Trainer log and evaluate now if the search needs a score here, whatever its own strategy is."""
        self._is_ending_epoch = True
        needs_a_score = self._loop.axis.unit == "epoch" or control.should_training_stop or args.eval_strategy == "no"
        if not (self._loop.goes_on and needs_a_score):
            return
        control.should_log = True
        evaluates_by_itself = args.eval_strategy == "epoch"
        if not evaluates_by_itself and self._trainer.eval_dataset is not None:
            control.should_evaluate = self._evaluated_step != state.global_step

    def _trainers_length(self, args: TrainingArguments, state: TrainerState) -> float:
        """Return how long the Trainer is set to train, in the unit that the search counts.

        The user is warned if that is less than the search's length, as every trial would then end early.
        """
        if self._loop.axis.unit == "step":
            length: float = state.max_steps
        elif args.max_steps > 0:
            length = state.num_train_epochs  # The Trainer has worked this out from `max_steps`.
        else:
            length = args.num_train_epochs
        return length

    # Starting and resuming

    def _train_or_resume(self, resume_from_checkpoint: str | bool | None = None, *others: Any, **named: Any) -> Any:
        """Stand in for `trainer.train`. If the trial has a checkpoint, that replaces any that the user has given."""
        trainer, loop = self._trainer, self._loop
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._adjust_the_arguments()
        loop.restart_state.note_constants(lambda: [trainer.model])  # `model_init` replaces the model.
        loop.begin()
        if not _CAN_RESUME:
            loop.notice("old_torch", "a restart starts over, as a Trainer can only resume with torch 2.6 or newer")
        trainer._load_optimizer_and_scheduler = partial(self._load_optimizer, trainer._load_optimizer_and_scheduler)
        if loop.resumed_from:
            resume_from_checkpoint = str(loop.resumed_from)
            self._prepare_to_resume(loop.resumed_from)
        self._is_training = True
        output = self._trainers_train(resume_from_checkpoint, *others, **named)
        self._is_training = False
        loop.end()
        return output

    def _adjust_the_arguments(self) -> None:
        """Keep the Trainer from hiding a diverged objective, and give it the search's length if it has no end."""
        args, loop = self._trainer.args, self._loop
        if loop.objective == "loss":
            args.logging_nan_inf_filter = False  # It would log a made-up loss for a diverged model.
        has_an_end = args.max_steps > 0 or 0 <= args.num_train_epochs < math.inf
        if has_an_end:
            return
        if loop.axis.unit == "step":
            args.max_steps = loop.axis.end
        else:
            args.num_train_epochs = loop.axis.end

    def _prepare_to_resume(self, checkpoint: Path) -> None:
        """Make the Trainer skip the batches that are done, and restore the trial's random state in place of its own.

        So it goes on exactly from the checkpoint. If that is another config's, it keeps its own batch size and the
        checkpoint's epoch. If nothing is left to train, it skips its epochs.
        """
        trainer, loop = self._trainer, self._loop
        trainer.args.ignore_data_skip = False
        self._restored_state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
        if loop.restart_state.is_from_another_config:
            trainer.args.auto_find_batch_size = False  # It would take the checkpoint's batch size.
            trainer._init_training_state = partial(self._keep_the_epoch, trainer._init_training_state)
        trainer._load_rng_state = lambda folder: loop.restore_random_state()
        if not loop.goes_on:
            trainer._run_epoch = self._skip_epoch

    def _load_optimizer(self, load: Any, checkpoint: str | None) -> None:
        """Wrap the Trainer's `load` of its optimizer and schedule, so that a fork keeps its own settings in them."""
        trainer, loop = self._trainer, self._loop
        loop.note_settings([trainer.optimizer, trainer.lr_scheduler])
        load(checkpoint)
        if loop.restart_state.is_from_another_config and hasattr(trainer.lr_scheduler, "lr_lambdas"):
            trainer.lr_scheduler.last_epoch = trainer.state.global_step  # `_keep_the_epoch` may have moved the step.
        loop.restart_state.finish_restoring()

    def _keep_the_epoch(self, init_state: Any, max_steps: int, steps_per_epoch: int, *others: Any) -> Any:
        """Wrap the Trainer's `init_state`, which returns the epochs that are done and the batches to skip.

        The Trainer works these out from the restored step, which under another batch size gives another epoch. So in a
        search by epochs, the step is worked out from the restored epoch instead.
        """
        trainer = self._trainer
        where_to_start = init_state(max_steps, steps_per_epoch, *others)
        trainer.state.train_batch_size = trainer._train_batch_size
        if self._loop.axis.unit == "step":
            return where_to_start
        trainer.state.global_step = round(trainer.state.epoch * steps_per_epoch)
        epochs, steps = divmod(trainer.state.global_step, steps_per_epoch)
        return epochs, steps * trainer.args.gradient_accumulation_steps

    def _restore_callbacks(self, saved: TrainerState) -> None:
        """Restore the state of the user's other callbacks in place, such as an early stopper's count.

        The Trainer's own way replaces them, and gives them the checkpoint's arguments even under another config.
        """
        states = {name: _as_a_list(each) for name, each in saved.stateful_callbacks.items()}
        for callback in self._trainer.callback_handler.callbacks:
            states_of_its_class = states.get(type(callback).__name__)
            if states_of_its_class:
                self._restore_callback(callback, states_of_its_class.pop(0))

    def _restore_callback(self, callback: TrainerCallback, state: dict[str, Any]) -> None:
        """Set the callback's saved attributes, and also its saved arguments unless they are another config's."""
        values = {}
        if not self._loop.restart_state.is_from_another_config:
            values = {key: value for key, value in state.get("args", {}).items() if key in vars(callback)}
        values |= state.get("attributes", {})
        for key, value in values.items():
            setattr(callback, key, value)

    def _skip_epoch(self, **_: Any) -> None:
        """Stand in for an epoch of a trial that is over already. The Trainer would see its stop only after a step."""
        self._trainer.control.should_training_stop = True

    # Reporting and saving

    def _log_evaluate_and_report(self, *arguments: Any, **named: Any) -> None:
        """Let the Trainer log and evaluate, as it does after each step and each epoch, and then report the result."""
        self._trainers_log_and_evaluate(*arguments, **named)
        if self._is_ending_epoch:
            self._is_ending_epoch = False
            self._report(is_end_of_epoch=True)
        elif not self._is_last_step_of_the_epoch():  # That step is reported with the epoch's end, which comes next.
            self._report(is_end_of_epoch=False)

    def _is_last_step_of_the_epoch(self) -> bool:
        """Tell whether the epoch's data is used up, or the Trainer has been told to cut the epoch short.

        The epoch's end then follows at the same step, which must be reported only once.
        """
        control = self._trainer.control
        is_used_up = self._trainer.state.epoch % 1 == 0
        return bool(is_used_up or control.should_training_stop or control.should_epoch_stop)

    def _report(self, is_end_of_epoch: bool) -> None:
        """Give this step to the trial's loop with its new metrics, and stop the Trainer if the trial is over."""
        loop, state, control = self._loop, self._trainer.state, self._trainer.control
        ends_a_turn = is_end_of_epoch or loop.axis.unit == "step"
        metrics = self._take_metrics(ends_a_turn)
        # A restart in mid-epoch would lose the beginning of the epoch's mean loss.
        can_restart = _CAN_RESUME and (ends_a_turn or loop.objective != "loss")
        part_of_epoch = state.epoch % 1
        is_cut_short = part_of_epoch and control.should_training_stop
        if is_end_of_epoch and not is_cut_short:
            part_of_epoch = 1
        stops_early = control.should_training_stop and state.global_step < state.max_steps
        loop.advance(state.global_step, part_of_epoch, metrics, can_restart, stops_early)
        if not loop.goes_on:
            control.should_training_stop = True

    def _take_metrics(self, ends_a_turn: bool) -> dict[str, Any]:
        """Return the metrics to report now, and forget them.

        In the middle of an epoch that the search counts, that is only an evaluation. The logs wait for the epoch's end.
        """
        metrics = self._logs if ends_a_turn else self._evaluation
        self._logs = {name: value for name, value in self._logs.items() if name not in metrics}
        self._evaluation = {}
        return metrics

    def _save(self, folder: Path) -> None:
        """Write a checkpoint of the Trainer's own kind, less the random state, which the trial saves."""
        trainer = self._trainer
        self._save_the_model(folder)
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        stateful = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        state = replace(trainer.state, stateful_callbacks=[*stateful, TrainerControl()])
        state.save_to_json(folder / TRAINER_STATE_NAME)

    def _save_the_model(self, folder: Path) -> None:
        """Let the Trainer save the model, which is adjusted meanwhile so that all its weights can be loaded again."""
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with ExitStack() as undo:
            if isinstance(model, PreTrainedModel):
                # By default some models, such as ViT, save weights under older names, which a resuming Trainer skips.
                model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
                undo.callback(delattr, model, "save_pretrained")
            elif not hasattr(model, "peft_config"):
                undo.enter_context(model.register_state_dict_post_hook(_untie))
            # Without `_internal_call`, the Trainer may also push the model to the Hub.
            trainer.save_model(str(folder), _internal_call=True)


def _without_the_epoch(metrics: dict[str, Any]) -> dict[str, Any]:
    """Drop the `epoch` that the Trainer adds to its logs. The trial's loop gives each report its position."""
    return {name: value for name, value in metrics.items() if name != "epoch"}


def _as_a_list(states: Any) -> list[Any]:
    """Return the saved states of one class of callbacks. The Trainer saves a list only if there are several."""
    return states if isinstance(states, list) else [states]


def _untie(model: Any, weights: dict[str, Any], *_: Any) -> None:
    """Give each tensor of a `state_dict` contiguous memory of its own, as safetensors refuses any other."""
    seen = set()
    for name, tensor in weights.items():
        memory = tensor.untyped_storage().data_ptr()
        if memory in seen:
            tensor = tensor.clone()
        weights[name] = tensor.contiguous()
        seen.add(memory)
