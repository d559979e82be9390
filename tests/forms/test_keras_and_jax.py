"""Keras's `fit`, Keras's objects and JAX's trees go through a restart with the result of an unbroken training.

Keras and JAX are imported only in the trials, as a process has one backend and must not fork once JAX has started.
"""

import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import pytest

import tunekit
from support.bench import losses

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("keras")]

LIBRARIES = {
    "jax": ("torch", "torch.utils.serialization", "jax", "keras"),
    "torch": ("torch", "torch._dynamo", "keras"),
}
both = pytest.mark.parametrize("backend", LIBRARIES)
on_torch = pytest.mark.parametrize("backend", ["torch"])
"""What does not depend on the backend runs on torch, which has nothing to compile."""


@pytest.fixture
def backend():
    return "jax"


@pytest.fixture
def bench(bench_with, backend, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    # The attempts share what JAX compiles, which would otherwise take most of their time.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax-cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    return bench_with(*LIBRARIES[backend])


def crash_once(config, trial, epoch):
    if trial.attempt == 1 and epoch == config.get("crash_in"):
        os._exit(3)


def visit(config, trial, epoch):
    with (trial.dir / "visits").open("a") as file:
        print(epoch, file=file)
    crash_once(config, trial, epoch)


def visits(bench, trial):
    """The epochs that have begun since the trial last started over."""
    return [int(epoch) for epoch in bench.file(trial, "visits").split()]


def metrics_of(trial):
    return {position: report.metrics for position, report in trial.history.items()}


def in_a_trial(bench, function):
    """The metrics that `function` returns."""
    trial = bench.run(lambda config, trial: {"loss": 0} | function(), epochs=1)
    assert trial.incidents == []
    return trial.history[1].metrics


def assert_goes_on_exactly(bench, train, config=None, **how):
    """Crashes in epoch 3 of 4, and returns the restarted trial."""
    straight = bench.run(train, config=config, **how)
    restarted = bench.run(train, config=(config or {}) | {"crash_in": 3}, **how)

    assert (straight.status, straight.incidents, straight.warnings) == ("completed", [], [])
    assert len(set(losses(straight).values())) == 4
    assert (restarted.attempts, visits(bench, restarted)) == (2, [1, 2, 3, 3, 4])
    assert (metrics_of(restarted), restarted.summary) == (metrics_of(straight), straight.summary)
    return restarted


def assert_would_start_over(trial, reason):
    assert (trial.status, trial.incidents) == ("completed", [])
    assert [saved for saved in trial.checkpoints if saved.resumable] == []
    [warning] = trial.warnings
    assert warning.kind == "unsaved_state"
    assert reason in warning.message


# Keras


def make_data():
    import numpy

    x = numpy.sin(numpy.arange(24, dtype="float32")).reshape(12, 2)
    return x, x[:, :1] * 2


def make_model(lr=0.05, is_compiled=True):
    """On torch, a dropout with a seed draws from its own generator, and one without from the global one."""
    import keras

    layers = keras.layers
    model = keras.Sequential([keras.Input((2,)), layers.Dropout(0.2), layers.Dropout(0.2, seed=1), layers.Dense(1)])
    if is_compiled:
        model.compile(keras.optimizers.Adam(lr), "mse", metrics=["mae"])
    return model


def make_loader():
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, make_data()))
    return torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))


def fit(config, trial):
    import keras

    class Noise(keras.callbacks.Callback):
        total = 0.0

        def on_epoch_begin(self, epoch, logs=None):
            visit(config, trial, epoch + 1)

        def on_epoch_end(self, epoch, logs=None):
            self.total += float(keras.random.uniform(()))
            logs["noise"] = self.total

    model, (x, y) = make_model(config.get("lr", 0.05)), make_data()
    # No change is as large as `min_delta`. So epoch 1 stays the best, and every second one after it halves the rate.
    stalled = {"monitor": "loss", "min_delta": 99}
    callbacks = [
        tunekit.KerasCallback(),
        Noise(),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, **stalled),
        keras.callbacks.EarlyStopping(patience=config.get("patience", 9), restore_best_weights=True, **stalled),
        keras.callbacks.CSVLogger(trial.dir / "log.csv"),
    ]
    data = {"x": make_loader(), "shuffle": False} if config.get("loader") else {"x": x, "y": y, "batch_size": 4}
    history = model.fit(**data, validation_data=(x, y), callbacks=callbacks, verbose=0, **config.get("fit", {}))
    steps, weight = int(model.optimizer.iterations.numpy()), model.get_weights()[0].sum()
    trial.report(steps=steps, epochs_in_history=len(history.epoch), weight=weight)


@both
def test_a_restarted_fit_equals_an_unbroken_one_and_its_best_epoch_can_be_loaded(bench):
    trial = assert_goes_on_exactly(bench, fit)

    rates = [metrics["learning_rate"] for metrics in metrics_of(trial).values()]
    assert rates == pytest.approx([0.05, 0.05, 0.05, 0.025])
    assert (trial.summary["steps"], trial.summary["epochs_in_history"]) == (12, 4)
    result = bench.result(trial)

    def load():
        model, (x, y) = make_model(is_compiled=False), make_data()
        result.restore(model=model)
        kernel, bias = model.get_weights()
        return {"val_loss": ((x @ kernel + bias - y) ** 2).mean()}

    best = trial.history[trial.best_position].metrics
    assert in_a_trial(bench, load)["val_loss"] == pytest.approx(best["val_loss"], rel=1e-5)


@on_torch
def test_a_fit_over_a_loader_restarts_exactly_and_stops_at_the_last_of_its_steps(bench):
    trial = assert_goes_on_exactly(bench, fit, {"loader": True}, steps=11)

    assert (list(losses(trial)), trial.summary["steps"]) == ([3, 6, 9, 11], 11)


@on_torch
def test_pruning_ends_the_fit_and_a_shorter_fit_is_warned_of(bench):
    trial = bench.run(fit, config={"fit": {"epochs": 3}}, prune_at=2)

    assert (trial.status, trial.summary["steps"]) == ("pruned", 6)
    [warning] = trial.warnings
    assert "ends after epoch 3, though the search allows 4; raise `epochs`" in warning.message


@on_torch
def test_a_fit_that_has_stopped_early_stays_stopped(bench):
    trial = bench.run(fit, config={"patience": 1})
    summary = dict(trial.summary)

    bench.run(fit, config={"patience": 1}, resume=trial)

    assert (trial.attempts, trial.incidents, visits(bench, trial), trial.summary) == (2, [], [1, 2], summary)


@on_torch
def test_a_fork_has_its_own_rate_lowered_as_its_parents_was(bench):
    trial = bench.run(fit, config={"lr": 0.05}, epochs=3, interval=9)

    bench.run(fit, config={"lr": 0.1}, resume=trial, interval=9)

    assert visits(bench, trial) == [1, 2, 3, 4]
    assert trial.history[4].metrics["learning_rate"] == pytest.approx(0.05)


@on_torch
def test_each_step_of_a_fit_is_progress_for_the_watchdog(bench):
    def count():
        from tunekit.standalone.heartbeats import HEARTBEATS
        from tunekit.training.current import current_session

        model, (x, y) = make_model(), make_data()
        model.fit(x, y, batch_size=4, validation_data=(x, y), callbacks=[tunekit.KerasCallback()], verbose=0)
        tunekit.current_trial().report(beats=current_session().link.beats[HEARTBEATS])

    assert bench.run(lambda config, trial: count(), epochs=1).summary == {"beats": 6}


@on_torch
@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("steps_per_epoch", "`steps_per_epoch`"),
        ("a dataset that shuffles itself", "the place of `fit` in its data"),
        ("a generator for validation", "the place of `fit` in its data"),
        ("a closure", "`LambdaCallback` uses a variable of an outer function"),
        ("an attribute", "`LambdaCallback` has changed an attribute"),
        ("freezing", "changes what is trainable"),
    ],
)
def test_a_fit_with_state_that_cannot_be_saved_would_start_over(bench, habit, reason):
    def train(config, trial):
        import keras

        class Shuffling(keras.utils.PyDataset):
            num_batches, shift = 2, 0

            def __getitem__(self, index):
                return x[index + self.shift :], y[index + self.shift :]

            def on_epoch_end(self):
                self.shift += 1

        model, (x, y), seen = make_model(), make_data(), []
        at_the_end = {
            "a closure": lambda epoch, logs: seen.append(epoch),
            "an attribute": lambda epoch, logs: setattr(other, "handle", object()),
            "freezing": lambda epoch, logs: setattr(model.weights[1], "trainable", False),
        }
        other = keras.callbacks.LambdaCallback(on_epoch_end=at_the_end.get(habit))
        data = {
            "steps_per_epoch": {"batch_size": 4, "steps_per_epoch": 1},
            "a dataset that shuffles itself": {"x": Shuffling(), "y": None},
            "a generator for validation": {"validation_data": ((x, y) for _ in range(99)), "validation_steps": 1},
        }
        model.fit(**{"x": x, "y": y} | data.get(habit, {}), callbacks=[other, tunekit.KerasCallback()], verbose=0)

    assert_would_start_over(bench.run(train, epochs=2), reason)


@both
def test_a_model_and_its_optimizer_in_a_plain_loop_restart_exactly(bench, backend):
    def train(config, trial):
        model, (x, y) = make_model(), make_data()
        optimizer, head = model.optimizer, model.layers[-1]
        for epoch in trial.epochs(optimizer=optimizer, model=model):
            visit(config, trial, epoch)
            if backend == "jax":
                loss, mae = model.train_on_batch(x, y)  # These are means since the training began.
            else:
                [loss], [mae] = model.fit(x, y, batch_size=4, verbose=0).history.values()
            trial.report(loss=loss, mae=mae, steps=optimizer.iterations.numpy(), bias=head.bias.numpy())

    assert_goes_on_exactly(bench, train)


@on_torch
@pytest.mark.parametrize(("habit", "reason"), [("not given", "changes `model`"), ("unbuilt", "call its `build`")])
def test_a_plain_loop_whose_model_cannot_be_restored_would_start_over(bench, habit, reason):
    def train(config, trial):
        import keras

        model, done = keras.Sequential([keras.layers.Dense(1)]), []
        if habit == "not given":
            model.build((None, 2))
        model.compile("sgd", "mse")
        for epoch in trial.epochs(done=done, model=None if habit == "not given" else model):
            done.append(epoch)
            trial.report(loss=model.train_on_batch(*make_data()))

    assert_would_start_over(bench.run(train, epochs=2), reason)


def test_tunekit_imports_neither_library():
    code = "import sys, tunekit; tunekit.KerasCallback, tunekit.Trial; assert not {'keras', 'jax'} & set(sys.modules)"

    subprocess.run([sys.executable, "-c", code], check=True)


# JAX


def make_state(lr=0.1):
    """Returns a state as flax and optax make it: a node with a function in a static field, and named tuples."""
    import jax
    import jax.numpy as jnp
    import numpy

    class Moments(NamedTuple):
        mean: object
        lr: object

    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class TrainState:
        params: object
        moments: object
        apply: object = field(metadata={"static": True})

    weights = jnp.array(numpy.ones(3, jnp.bfloat16))
    moments = (Moments(jnp.array(numpy.zeros(3, "float32")), jnp.asarray(lr)), None)
    return {"train": TrainState({"w": weights}, moments, lambda w: w * w), "key": jax.random.key(0, impl="rbg")}


def step(train, key):
    import jax

    key, drawn = jax.random.split(key)
    (moments, _), weights = train.moments, train.params["w"]
    moments = moments._replace(mean=0.5 * moments.mean + jax.random.uniform(drawn, (3,)))
    weights = weights - moments.lr * moments.mean.astype("bfloat16")  # Only a weak rate leaves this in bfloat16.
    return replace(train, params={"w": weights}, moments=(moments, None)), key, train.apply(weights).sum()


def train_a_tree(config, trial):
    import jax

    state, update = make_state(config.get("lr", 0.1)), jax.jit(step)
    as_built = jax.tree.structure(state["train"]), jax.tree.map(jax.typeof, state)
    for epoch in trial.epochs(state=state):
        visit(config, trial, epoch)
        now = {name: state[name] for name in ("train", "key")}
        assert (jax.tree.structure(state["train"]), jax.tree.map(jax.typeof, now)) == as_built
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(now))
        state["train"], state["key"], loss = update(state["train"], state["key"])
        state.setdefault("first", state["train"])
        state["on_the_host"] = jax.device_get(state["first"].params["w"])
        trial.report(loss=loss, lr=state["train"].moments[0].lr, first=state["on_the_host"][0])


def test_a_tree_restarts_exactly_and_its_best_epoch_can_be_loaded(bench):
    trial = assert_goes_on_exactly(bench, train_a_tree)
    result = bench.result(trial)

    def load():
        state = make_state()
        with pytest.raises(tunekit.TunekitError, match="holds a TrainState at `train`"):
            result.restore(state={})
        result.restore(state=state)
        assert state["on_the_host"].dtype == state["train"].params["w"].dtype == "bfloat16"
        return {"restored": state["train"].apply(state["train"].params["w"]).sum()}

    assert in_a_trial(bench, load)["restored"] == pytest.approx(min(losses(trial).values()), rel=0.01)


def test_a_fork_keeps_its_own_rate_in_a_tree(bench):
    trial = bench.run(train_a_tree, config={"lr": 0.25}, epochs=1, interval=9)

    bench.run(train_a_tree, config={"lr": 0.5}, epochs=2, resume=trial, interval=9)

    assert (visits(bench, trial), trial.history[2].metrics["lr"]) == ([1, 2], 0.5)


def rebinds_the_given_name(trial, params, update):
    kept = {}
    for _ in trial.epochs(params=params, kept=kept):
        params = kept["latest"] = update(params)
        trial.report(loss=params["w"])


def rebinds_a_second_name(trial, params, update):
    state = {"params": params}
    for _ in trial.epochs(state=state):
        params = state["params"] = update(params)
        trial.report(loss=params["w"])


def rebinds_an_array_that_is_not_given(trial, params, update):
    state, weight = {"params": params}, params["w"] * 1
    for _ in trial.epochs(state=state):
        for _ in range(2):  # The second array can have the address of the first.
            weight = weight / 2
        state["params"] = update(state["params"])
        trial.report(loss=weight)


def changes_a_deep_tree_that_is_not_given(trial, params, update):
    state, average = {"params": params}, [[[[[[[[params["w"] * 1]]]]]]]]
    for _ in trial.epochs(state=state):
        state["params"], average = update(state["params"]), update(average)
        trial.report(loss=state["params"]["w"])


def changes_a_static_field(trial, params, update):
    state = make_state()
    for epoch in trial.epochs(state=state):
        state["train"] = replace(state["train"], apply=partial(pow, epoch))
        trial.report(loss=-epoch)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (rebinds_the_given_name, 'state["params"] = ...'),
        (rebinds_a_second_name, "changes `params`"),
        (rebinds_an_array_that_is_not_given, "changes `weight`"),
        (changes_a_deep_tree_that_is_not_given, "changes `average`"),
        (changes_a_static_field, "the static fields of `state/train`"),
    ],
)
def test_a_stale_tree_is_never_restored(bench, loop, reason):
    def train(config, trial):
        import jax

        loop(trial, {"w": jax.numpy.asarray(1.0)}, partial(jax.tree.map, lambda weight: weight / 2))

    trial = bench.run(train, epochs=2)

    assert_would_start_over(trial, reason)
    assert bool(trial.checkpoints) == (loop is not rebinds_the_given_name)


def test_a_tree_that_cannot_change_in_place_is_refused_with_the_idiom(bench):
    def train(config, trial):
        trial.epochs(train=make_state()["train"])

    assert 'write state["train"] = ... in the loop' in bench.run(train).incidents[0].message
