"""Draw a training function as people write one, and run it by itself, with no tunekit and no break."""

import contextlib
import random
import textwrap
from pathlib import Path
from typing import NamedTuple

EPOCHS = 5


class Habit(NamedTuple):
    """One thing that a function keeps from turn to turn."""

    before: str
    in_each_turn: str
    term: str = "0"
    """What it adds to the loss."""
    given: str = ""
    """Its argument to `trial.epochs`."""
    after: str = ""
    is_saved: bool = True
    """Whether a checkpoint has all of it that matters."""


PLAIN = {
    "a dict": Habit("state = {'w': 1.0}", "state['w'] *= 0.7", "state['w']", "state=state"),
    "a given list": Habit("seen = []", "seen.append(random.random())", "sum(seen) / 9", "seen=seen"),
    "named tuples": Habit(
        "buffer = []", "buffer.append(Step(epoch))", "1 / buffer[-1].reward + buffer[0].reward", "buffer=buffer"
    ),
    "a part with its own name": Habit(
        "whole = {'parts': {'all': []}}; part = whole['parts']['all']",
        "part.append(epoch)",
        "1 / sum(part)",
        "whole=whole",
    ),
    "a namespace": Habit("args = types.SimpleNamespace(rate=1)", "args.rate /= 2", "args.rate", is_saved=False),
    "a value for a handler": Habit(
        "rate = 1", "try:\n    raise ValueError\nexcept ValueError:\n    rate /= 2; used = rate", "used", is_saved=False
    ),
    "a count for the log": Habit("calls = 0", "calls += 1; print('calls', calls)"),
    "a clock": Habit("began = time.time()", "print(time.time() - began); began = time.time()"),
    "a sum that each turn begins anew": Habit(
        "total = 0", "total = 0\nfor batch in range(3):\n    total += batch / epoch", "total"
    ),
    "a meter": Habit("meter = Meter()", "meter.reset(); meter.add(1 / epoch)", "meter.total"),
    "a value of the last turn": Habit("", "latest = epoch**2", after="trial.report(latest=latest)"),
    "a plain number": Habit(
        "momentum = 0.0", "momentum = 0.5 * momentum + random.random()", "momentum", is_saved=False
    ),
    "a best value": Habit("best = 0", "best = max(best, 1 / epoch)", after="trial.report(best=best)", is_saved=False),
    "a list": Habit("history = []", "history.append(epoch)", "1 / len(history)", is_saved=False),
    "an object": Habit("own = Model()", "own.fit()", "own.weight", is_saved=False),
    "a generator": Habit("draws = random.Random(3)", "noise = draws.random()", "noise", is_saved=False),
    "a cycle": Habit("rates = itertools.cycle([1, 2, 3])", "pace = next(rates)", "pace", is_saved=False),
    "a dict that is bound anew": Habit(
        "params = {'w': 1.0}", "params = {'w': params['w'] / 2}", "params['w']", "params=params", is_saved=False
    ),
}
TORCH = Habit(
    """
    import torch
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4, shuffle=True)
    """,
    """
    for rows in loader:
        optimizer.zero_grad()
        error = (net(rows) - rows.sum(1, keepdim=True)).square().mean()
        error.backward()
        optimizer.step()
    schedule.step()
    """,
    "error.item()",
    "net=net, optimizer=optimizer, schedule=schedule",
)

_TOP = """
import collections, itertools, os, pathlib, random, time, types

Step = collections.namedtuple("Step", "reward")

class Model:
    weight = 1.0

    def fit(self):
        self.weight *= 0.6

class Meter:
    def reset(self):
        self.total = 0

    def add(self, value):
        self.total += value

def moment(config, trial, name):
    if trial.attempt == 1 and name == config.get("breaks_at"):
        if config["how"] == "crash":
            os._exit(1)
        pathlib.Path(config["signal"]).touch()
        time.sleep(60 if config["how"] == "hang" else 0.4)

def note(epoch, loss):
    pass
"""
_LOOPS = {
    "tunekit's": ("for epoch in trial.epochs({given}):", ""),
    "its own": (f"for epoch in range(1, {EPOCHS + 1}):", ""),
    "its own, counted": (f"for epoch in range(1, {EPOCHS + 1}):", "epoch=epoch, "),
    "its own, counted from 0": (f"for epoch in range(1, {EPOCHS + 1}):", "epoch=epoch - 1, "),
}


class Training:
    def __init__(self, seed, with_torch=False):
        draw = random.Random(seed)
        self.loop = "tunekit's" if with_torch else draw.choices(list(_LOOPS), [6, 1, 1, 1])[0]
        names = [name for name in PLAIN if PLAIN[name].is_saved or draw.random() < 0.4]
        self.habits = [PLAIN[name] for name in draw.sample(names, draw.randint(1, 3))] + [TORCH] * with_torch
        self.rule = draw.choice(["best", "last"])
        self.last_epoch = draw.choice([EPOCHS, EPOCHS, EPOCHS - 1])
        self.has_a_baseline = self.loop == "tunekit's" and draw.random() < 0.3
        self.reports_twice = draw.random() < 0.4
        self.returns_its_score = self.rule == "last" and draw.random() < 0.5
        self.break_epoch = draw.randint(3, self.last_epoch)
        self.breaks_at = draw.choice([f"start of {self.break_epoch}", f"end of {self.break_epoch}", "the end"])
        self.how = draw.choices(["crash", "interrupt", "hang"], [6, 3, 1])[0]
        self.other_report_comes_last = draw.random() < 0.5
        self.other_report_is_counted = draw.random() < 0.5

    @property
    def has_all_its_state_saved(self):
        is_given_something = self.loop == "tunekit's" and any(habit.given for habit in self.habits)
        return is_given_something and all(habit.is_saved for habit in self.habits)

    @property
    def source(self):
        head, count = _LOOPS[self.loop]
        reports = [
            f"trial.report({count * self.other_report_is_counted}train_loss=2 * loss)" * self.reports_twice,
            f"note(epoch, loss); trial.report({count}loss=loss)",
        ]
        turn = [
            "moment(config, trial, f'start of {epoch}')",
            *(habit.in_each_turn for habit in self.habits),
            f"loss = random.random() + {' + '.join(habit.term for habit in self.habits)}",
            "pathlib.Path(f'epoch-{epoch}').write_text(str(loss))",
            *(reversed(reports) if self.other_report_comes_last else reports),
            "moment(config, trial, f'end of {epoch}')",
            f"if epoch == {self.last_epoch}:\n    break" * (self.last_epoch < EPOCHS),
        ]
        before = [*(habit.before for habit in self.habits), "trial.report(loss=0.0)" * self.has_a_baseline]
        head = head.format(given=", ".join(filter(None, (habit.given for habit in self.habits))))
        after = [
            "moment(config, trial, 'the end')",
            "pathlib.Path('final').write_text(str(loss))",
            *(habit.after for habit in self.habits),
            "return loss / 2" * self.returns_its_score,
        ]
        body = _block([*before, head], level=1) + _block(turn, level=2) + _block(after, level=1)
        return f"{_TOP}\ndef train(config, trial):\n{body}"


def _block(parts, level):
    return "".join(textwrap.indent(textwrap.dedent(part).strip("\n"), "    " * level) + "\n" for part in parts if part)


class ByItself:
    """Stands in for the trial in a plain call of the function, and keeps what that gives."""

    attempt = 1

    def __init__(self, training, folder, seed):
        self.losses, self.summary = {}, {}
        names = {"__name__": "train"}
        exec(training.source, names)
        names["note"] = self.losses.__setitem__
        random.seed(seed)
        if TORCH in training.habits:
            __import__("torch").manual_seed(seed)
        with contextlib.chdir(folder):
            returned = names["train"]({}, self)
        self.files = {path.name: path.read_text() for path in Path(folder).iterdir()}
        by_rule = {"best": min(self.losses.values()), "last": [*self.losses.values()][-1]}
        self.score = by_rule[training.rule] if returned is None else returned

    def epochs(self, **objects):
        return range(1, EPOCHS + 1)

    def report(self, **metrics):
        self.summary |= {name: metrics[name] for name in ("best", "latest") if name in metrics}
