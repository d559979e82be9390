"""The standing that follows from the ledger.

From tunekit it takes only what was decided: which trials there are, whose forks they are, how they ended, how far each
was heard, and what a confirmation is to run. Every config, value, score and place comes from the ledger.
"""

import ast
import re
from dataclasses import dataclass
from functools import cached_property, cmp_to_key
from statistics import fmean

from truth.ledger import read_journal, read_ledger

ENDED = ("completed", "pruned", "failed")
# Each gives the score, and the turn whose state goes with it.
RULES = {
    "best": lambda turns, loss: ((best := min(turns, key=lambda turn: loss(turn["value"])))["value"], best),
    "last": lambda turns, loss: (turns[-1]["value"], turns[-1]),
    "mean": lambda turns, loss: (fmean(turn["value"] for turn in turns), turns[-1]),
    "recent": lambda turns, loss: RULES["mean"](
        [t for t in turns if t["position"] > 0.9 * turns[-1]["position"]], loss
    ),
}


@dataclass
class Trial:
    shown: dict
    """Its entry in `status --json`."""
    is_repeat: bool
    attempts: list
    parent: "Trial | None"
    training: list | None = None
    """The turns of the one training that its history comes from."""
    heard: list | None = None
    """Those of them that are in its history."""
    score: float | None = None
    scored_turn: dict | None = None
    raced: tuple = ()
    """Its repeats under `repeats`."""
    inherited: tuple = ()
    """For each turn before its fork, the trial that made it."""

    id = property(lambda self: self.shown["id"])
    status = property(lambda self: self.shown["status"])
    length = property(lambda self: self.shown["length"])
    has_ended = property(lambda self: self.status in ENDED)

    is_mutated = property(lambda self: self.shown["replaces"] is not None)

    @property
    def root(self):
        return self.parent.root if self.parent and not self.is_mutated else self

    @property
    def scores(self):
        own = [self.score, *(run.score for run in self.raced if run.status == "completed")]
        return [score for score in own if score is not None]

    @property
    def mean(self):
        return self.score and fmean(self.scores)

    def config_at(self, position):
        return self.inherited[position - 1].config if position <= self.shown["start"] else self.config

    @property
    def config(self):
        """As its code got it. `None` if that has never run."""
        if self.is_mutated and not self.attempts:
            return re.sub(r"'x': \d+", f"'x': {self.shown['config']['x']}", self.parent.config)
        return self.attempts[0].config if self.attempts else self.parent and self.parent.config

    @property
    def x(self):
        return ast.literal_eval(re.search(r"'x': ([^,}]+)", self.config)[1]) if self.config else None

    def __repr__(self):
        kind = "repeat" if self.is_repeat else "fork"
        origin = f"{kind} {self.id} of {self.parent.id}" if self.parent else f"trial {self.id}"
        return f"<{origin}, {self.status}, x={self.x}, length {self.length}, score {self.score}>"


class Truth:
    def __init__(self, case, status, folder):
        self.case, self.status, self.folder = case, status, folder
        self.rule, self.keep = case.settings["score"], case.settings["checkpoints"]["keep"]
        self.forbidden_xs = {int(rule.removeprefix("x != ")) for rule in case.settings.get("require", [])}
        self.most_cost = case.settings.get("constraints", {}).get("cost", {}).get("max")
        ledger, self.trials = read_ledger(case, folder.name), {}
        for shown in sorted(
            status["trials"] + status["confirmation_runs"] + status["repeat_runs"], key=lambda shown: shown["id"]
        ):
            is_repeat = shown not in status["trials"]
            trial = Trial(shown, is_repeat, ledger[shown["id"]], self.trials.get(shown["parent"]))
            self.trials[trial.id] = trial
            self._score(trial)
            if shown in status["repeat_runs"]:
                trial.parent.raced += (trial,)
        self._note_inheritance()
        self.own = [trial for trial in self.trials.values() if not trial.is_repeat]
        self.all_repeats = [trial for trial in self.trials.values() if trial.is_repeat]

    def loss(self, value):
        return value if self.case.settings["mode"] == "min" else -value

    @property
    def defaults_ids(self):
        """The defaults run first, so this has the id 0, or nothing."""
        return {0} & self.trials.keys() if "defaults" in self.case.settings else set()

    def forks_of(self, trial):
        return [each for each in self.own if each.parent is trial and not each.is_mutated]

    @cached_property
    def repeats(self):
        """Of the latest complete confirmation, by finalist."""
        eras = {event["trial"]: event["era"] for event in read_journal(self.folder, "trial_created")}
        ended = {(run.root.id, run.shown["seed"], eras[run.id]): run for run in self.all_repeats if run.has_ended}
        for plan in reversed(read_journal(self.folder, "confirmation_started")):
            runs = {
                each: [ended.get((self.trials[each].root.id, seed, plan["era"])) for seed in plan["seeds"]]
                for each in plan["finalists"]
            }
            if all(all(own) for own in runs.values()):
                return runs
        return {}

    @property
    def lacks_a_seed(self):
        """Whether a run of the confirmation has failed for a reason other than its config."""
        runs = (run for own in self.repeats.values() for run in own)
        return any(run.status == "failed" and run.shown["cause"] not in ("diverged", "oom") for run in runs)

    @cached_property
    def fresh_scores(self):
        return {each: [run.score for run in runs if run.status == "completed"] for each, runs in self.repeats.items()}

    @cached_property
    def places(self):
        """By the first trial of each finalist's lineage."""
        scores = self.fresh_scores
        order = sorted(scores, key=lambda each: (-len(scores[each]), self.loss(sum(scores[each]))))
        return {self.trials[each].root.id: place for place, each in reversed(list(enumerate(order)))}

    def is_forbidden(self, trial):
        """The ledger has no config of a trial that was killed before its code began."""
        return (trial.x if trial.config else trial.shown["config"].get("x")) in self.forbidden_xs

    def is_replaced(self, trial):
        forks = self.forks_of(trial)
        return trial.status == "pruned" and any(fork.status in ("completed", "failed") for fork in forks)

    def is_infeasible(self, trial):
        runs = [run for run in self.all_repeats if run.root is trial.root and run.status == "completed"]
        costs = [each.scored_turn["cost"] for each in [trial, *runs] if each.heard]
        return self.most_cost is not None and any(cost > self.most_cost for cost in costs)

    def is_ranked(self, trial):
        has_score = trial.score is not None and trial.status != "failed"
        return has_score and not self.is_forbidden(trial) and not self.is_replaced(trial)

    @cached_property
    def order(self):
        """The trials that may win, best first."""
        return self.best_first(each for each in self.own if self.is_ranked(each) and not self.is_infeasible(each))

    @property
    def winner(self):
        return self.order[0] if self.order else None

    def best_first(self, trials, with_confirmation=True):
        return sorted(trials, key=cmp_to_key(lambda a, b: -1 if self._winner_of(a, b, with_confirmation) is a else 1))

    def _winner_of(self, one, other, with_confirmation):
        """Ask the manual's questions under "Who wins" in turn, until one of them tells the two apart."""
        wanted = self.case.settings.get("repeats", 1)

        def seeds(trial):
            return min(len(trial.scores), wanted) if trial.status == "completed" else 0

        def is_confirmed_ahead(a, b):
            return a.root.id in self.places and self.places[a.root.id] < self.places.get(b.root.id, len(self.repeats))

        def has_had_all_its_repeats(a, b):
            return wanted > 1 and seeds(a) == wanted > seeds(b)

        def has_trained_further(a, b):
            return self.rule != "best" and a.status == "completed" and (b.status != "completed" or a.length > b.length)

        def has_more_repeats(a, b):
            return wanted > 1 and seeds(a) > seeds(b)

        def scores_better(a, b):
            return a.mean < b.mean if self.case.settings["mode"] == "min" else a.mean > b.mean

        questions = [is_confirmed_ahead] if with_confirmation else []
        questions += [has_had_all_its_repeats, has_trained_further, has_more_repeats, scores_better]
        for question in questions:
            if question(one, other) or question(other, one):
                return one if question(one, other) else other
        return one if one.id < other.id else other

    def role(self, trial):
        roles = {
            "repeat": trial.is_repeat,
            "winner": trial is self.winner,
            "forbidden": self.is_forbidden(trial),
            "replaced": self.is_replaced(trial),
            "infeasible": self.is_infeasible(trial),
            "finalist": trial.id in self.repeats,
        }
        return next((role for role, applies in roles.items() if applies), None)

    def _note_inheritance(self):
        """A parent that starts over after a fork changes nothing for that fork."""
        events = [*read_journal(self.folder, "trial_created"), *read_journal(self.folder, "trial_reopened")]
        present = {}
        for event in sorted(events, key=lambda event: event["serial"]):
            if start := event.get("start"):
                trial = self.trials[event["trial"]]
                makers = (*present.get(trial.parent.id, ()), *[trial.parent] * int(start))
                trial.inherited = present[trial.id] = makers[: int(start)]
            elif event.get("from_scratch"):
                present[event["trial"]] = ()

    def _score(self, trial):
        reported = ((each["position"], each["metrics"].get("loss")) for each in trial.shown["history"])
        history = {position: value for position, value in reported if position and value is not None}
        if not history:
            assert trial.status != "completed", f"trial {trial.id} is completed without a value"
            return
        for turns in self._trainings_of(trial):
            if history.items() <= {turn["position"]: turn["value"] for turn in turns}.items():
                trial.training, trial.heard = turns, [turn for turn in turns if turn["position"] in history]
                trial.score, trial.scored_turn = RULES[self.rule](trial.heard, self.loss)
                return
        wrote = {each.name: [turn["value"] for turn in each.turns] for each in trial.attempts}
        raise AssertionError(f"the history is not that of one training: {trial} has {history}, its code wrote {wrote}")

    def _trainings_of(self, trial):
        """A kill can cut an attempt off before it is heard of, but a completed trial's training is its last."""
        own = [attempt.turns for attempt in reversed(trial.attempts)]
        if trial.status == "completed" and self.case.form.keeps != "checkpoint":
            return [turns for turns in own if turns][:1]
        ancestors = []
        while trial.parent and not trial.is_repeat:
            ancestors.append(trial := trial.parent)
        return own + [attempt.turns for each in ancestors for attempt in reversed(each.attempts)]
