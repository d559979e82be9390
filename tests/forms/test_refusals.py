"""Each refusal of a trial's reports names a fix, and with that fix the same training gets its right score."""

from typing import NamedTuple

import pytest

from support.sources import held, write

LOSSES = "LOSSES = [0.8, 0.6, 0.2, 0.4]\n"


class Refusal(NamedTuple):
    code: str
    """The body of a function, or under a `command` a program. `{FIX}` is where an edit goes."""
    settings: dict
    fixes: dict
    """By the words with which the refusal names it: the text of an edit or changed settings, and the right score."""


LOOP = "for epoch in trial.epochs():\n"
FUNCTIONS = {
    "two scores in one turn": Refusal(
        LOOP + "  for half in (0, 1): trial.report(loss=LOSSES[2 * epoch - 2 + half], {FIX})",
        {"epochs": 2},
        {"epoch=2.5": ("epoch=epoch - 0.5 + half / 2", 0.2)},
    ),
    "a baseline before an own loop": Refusal(
        "trial.report(loss=0.1, {FIX})\nfor loss in LOSSES:\n  trial.report(loss=loss)",
        {},
        {"step=0": ("step=0", 0.2)},
    ),
    "a baseline at epoch 0, through a helper": Refusal(
        "def log(**metrics): trial.report(**metrics)\nlog(loss=0.1, epoch=0, {FIX})\n"
        "for epoch, loss in enumerate(LOSSES, 1): log(loss=loss, epoch=epoch)",
        {},
        {"step=0": ("step=0", 0.2)},
    ),
    "a baseline with the count of the first epoch": Refusal(
        "trial.report(loss=0.1, epoch=0, {FIX})\nfor n, loss in enumerate(LOSSES): trial.report(loss=loss, epoch=n)",
        {},
        {"step=0": ("step=0", 0.2)},
    ),
    "a warm-up before an endless loop": Refusal(
        "trial.report(loss=0.1, {FIX})\nwhile True: trial.report(loss=0.3)",
        {},
        {"epoch=1": ("epoch=1", 0.1)},
    ),
    "a baseline before a loop that cannot be foreseen": Refusal(
        "trial.report(loss=0.1, {FIX})\nfor epoch in getattr(trial, 'epochs')(): trial.report(loss=LOSSES[epoch - 1])",
        {},
        {"step=0": ("step=0", 0.2)},
    ),
    "only the step advances": Refusal(
        "for step, loss in enumerate(LOSSES, 1): trial.report({{'loss': loss, 'step': step, 'epoch': 0, {FIX}}})",
        {},
        {"count in `steps`": ({"epochs": None, "steps": 4}, 0.2), "fractional `epoch`": ("'epoch': step / 4", 0.2)},
    ),
    "folds": Refusal(
        "for index, loss in enumerate(LOSSES): trial.report(loss=loss, epoch=index % 2)",
        {"epochs": 2},
        {"score: mean": ({"epochs": 4, "score": "mean"}, 0.5), "score: last": ({"epochs": 4, "score": "last"}, 0.4)},
    ),
    "episodes": Refusal(
        "for epoch in (1, 2):\n  for loss in LOSSES[:3]: trial.report(loss=loss / epoch, epoch=epoch)",
        {"epochs": 2},
        {"score: recent": ({"score": "recent"}, 1.6 / 6)},
    ),
}
PROGRAMS = {
    "the last frame of a bar": Refusal(
        "open('log.csv', 'w').write('loss\\n' + ''.join(f'{{loss}}\\n' for loss in LOSSES))\n"
        "print('Epoch 3/3  ━━━━━━━━ 4/4 0:00:00 9.15it/s train: 0.359')\nprint('      loss: 0.4')",
        {},
        {"score: last": ({"score": "last"}, 0.4), "`metrics`": ({"command": {"metrics": {"csv": "log.csv"}}}, 0.2)},
    ),
    "epochs that are taken for steps": Refusal(
        "for loss in LOSSES: print(f'loss={{loss}}')",
        {"epochs": None, "steps": 400},
        {"count in `epochs`": ({"epochs": 4, "steps": None}, 0.2)},
    ),
    "lines past the end": Refusal(
        "for loss in LOSSES: print(f'half way: loss={{loss / 9}}\\nat the end: loss={{loss}}')",
        {},
        {"`pattern`": ({"command": {"pattern": r"the end: loss=(?P<loss>\S+)"}}, 0.2)},
    ),
}
REFUSALS = FUNCTIONS | PROGRAMS


def run(bench, root, name, fix):
    edit, settings = (fix, {}) if isinstance(fix, str) else ("", dict(fix))
    code, keys = REFUSALS[name].code.format(FIX=edit), {}
    if name in PROGRAMS:
        keys["command"] = {"run": "python train.py"} | settings.pop("command", {})
    else:
        code = "def train(config, trial):\n" + "".join(f"  {line}\n" for line in code.splitlines())
    write(root, {"train.py": LOSSES + code})
    return bench.run(
        held(root, root.parents[1] / f"snapshot-{bool(fix)}", **keys), **REFUSALS[name].settings | settings
    )


@pytest.mark.parametrize(("name", "words"), [(name, words) for name in REFUSALS for words in REFUSALS[name].fixes])
def test_the_fix_of_a_refusal_works(bench, root, name, words):
    fix, score = REFUSALS[name].fixes[words]

    refused = run(bench, root, name, "")
    fixed = run(bench, root, name, fix)

    assert (refused.score, refused.incidents[-1].action) == (None, "stop_search")
    assert words.lower() in refused.incidents[-1].fix.lower()
    assert (fixed.status, fixed.score, fixed.incidents) == ("completed", pytest.approx(score), [])
