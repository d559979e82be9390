"""Supervise real trials without Ray."""

import copy
import inspect
import pickle
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from tunekit.attempts.launcher import Launcher
from tunekit.experiment.settings import Checkpoints, Watchdog
from tunekit.model.axis import Axis
from tunekit.model.events import Decision, SearchStarted, TrialCreated
from tunekit.model.objective import Objective
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Assignment, Placement, Plan, Rules
from tunekit.protocol.uplink import Uplink
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.store.view import SearchView
from tunekit.supervision.supervisor import Supervisor
from tunekit.system import pickling
from tunekit.views.result import TrialResult
from tunekit.workspace.project import Project

TESTS = Path(__file__).parents[1]


class JournalUplink(Uplink):
    def __init__(self, recorder, on_event):
        super().__init__()
        self.timings = recorder.record.timings
        self._recorder = recorder
        self._on_event = on_event

    def send(self, event):
        self._recorder.append(copy.deepcopy(event))
        self._on_event(event, self)


class Bench:
    """A search folder, and trials that are run in it one by one."""

    def __init__(self, path, launcher):
        path.mkdir(exist_ok=True)
        self.folder = SearchFolder(path)
        self.launcher = launcher
        self.recorder = Recorder(self.folder, keep=3)
        self.recorder.append(SearchStarted({"name": "bench", "metric": "loss", "mode": "min", "epochs": 4}))
        self.judged, self.judged_scores = [], []

    def run(self, train, *, config=None, resume=None, prune_at=None, on_event=lambda event, uplink: None, **settings):
        """Returns the trial as the journal has it. `settings` are fields of the plan's parts."""
        watchdog = {name: settings.pop(name) for name in list(settings) if name in Watchdog.model_fields}
        if isinstance(train, Code):
            code = train
        elif isinstance(train, str):
            code = Code(self.folder.path, train)
        else:
            code = Code(TESTS, pickled=pickling.dumps(train), sys_path=(str(TESTS),))
        if code.project is None and code.directory != self.folder.path:
            code = replace(code, project=Project(str(code.directory), str(code.directory), shared=("data",)))
        every_epoch = Checkpoints(every=1)  # What `auto` saves depends on the machine's speed.
        axis = Axis.of({"epochs": settings.pop("epochs", 4), "steps": settings.pop("steps", None)})
        objective = settings.get("objective", Objective("loss", "min", settings.pop("score", "best")))
        defaults = {"axis": axis, "checkpoints": every_epoch, "objective": objective}
        placement = {name: settings.pop(name) for name in list(settings) if name in Placement.__dataclass_fields__}
        plan = Plan(
            code, Rules(watchdog=Watchdog(**watchdog), **defaults | settings), Placement(self.folder, **placement)
        )
        with self.recorder.lock:
            number = resume.id if resume else len(self.recorder.record.trials)
            if not resume:
                described = self.recorder.record.experiment | {"steps": None, axis.key: axis.end}
                described |= {"metric": objective.metric, "mode": objective.mode, "score": objective.rule}
                bounds = {name: {"min": low, "max": high} for name, low, high in objective.constraints}
                described["constraints"] = bounds
                self.recorder.record.experiment, self.recorder.record.objective = described, Objective.of(described)
                self.recorder.append(TrialCreated(number, {}, {}, seed=7))
            record = self.recorder.record.trials[number]
            record.length = axis.end
            assignment = Assignment(copy.deepcopy(record), pickle.dumps(config or {}))
        self.judged, self.judged_scores = [], []

        def judge(report):
            self.judged.append(report.position)
            if objective.metric in report.metrics:
                self.judged_scores.append(report.metrics[objective.metric])
            return Decision.PRUNE if report.position == prune_at else Decision.GO

        Supervisor(plan, assignment, self.launcher, JournalUplink(self.recorder, on_event), judge=judge).run()
        return record

    @contextmanager
    def beside(self):
        """A second supervisor of the same search."""
        other = copy.copy(self)
        with closing(Launcher([], threads=1)) as other.launcher:
            yield other

    def result(self, trial):
        return TrialResult(SearchView.of(self.folder, self.recorder.record), trial.id)

    def file(self, trial, name):
        return (self.folder.files(trial.id) / name).read_text()


def line_of(function, text):
    """`file.py:12`, for the line of `function` that has this text."""
    lines, first = inspect.getsourcelines(function)
    index = next(index for index, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(function)).name}:{first + index}"


def losses(trial):
    return {epoch: report.metrics.get("loss") for epoch, report in trial.history.items()}
