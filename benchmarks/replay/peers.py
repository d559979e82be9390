"""The strongest searches of other libraries, each at its defaults. Syne Tune's is left out unless it is installed."""

import math
from datetime import datetime
from functools import partial
from importlib.util import find_spec

import numpy as np
import optuna

from replay.simulation import search


class TpeWithHyperband:
    def __init__(self, table, seed):
        self.space = {name: optuna.distributions.FloatDistribution(0, 1) for name in table.names}
        self.study = optuna.create_study(
            study_name=f"seed {seed}",  # The name decides each trial's bracket.
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(max_resource=table.epochs),
        )
        self.running = {}

    def ask(self, trial):
        self.running[trial] = asked = self.study.ask(self.space)
        return [asked.params[name] for name in self.space]

    def goes_on(self, trial, epoch, loss, is_last):
        asked = self.running[trial]
        asked.report(loss, epoch)
        if math.isnan(loss) or (not is_last and asked.should_prune()):
            self.study.tell(self.running.pop(trial), state=optuna.trial.TrialState.PRUNED)
        elif is_last:
            self.study.tell(self.running.pop(trial), loss)
        return trial in self.running


class AshaWithCqr:
    """Conformal quantile regression. Its model takes no NaN, so a diverged trial reports the worst loss so far."""

    def __init__(self, table, seed):
        from syne_tune.config_space import uniform
        from syne_tune.optimizer.baselines import ASHACQR

        np.random.seed(seed)
        space = {name: uniform(0, 1) for name in table.names}
        self.scheduler = ASHACQR(space, metric="loss", time_attr="epoch", max_t=table.epochs, random_seed=seed)
        self.names, self.running, self.worst = table.names, {}, -math.inf

    def ask(self, trial):
        from syne_tune.backend.trial_status import Trial

        self.running[trial] = asked = Trial(trial, self.scheduler.suggest().config, datetime.now().astimezone())
        self.scheduler.on_trial_add(asked)
        return [asked.config[name] for name in self.names]

    def goes_on(self, trial, epoch, loss, is_last):
        self.worst = max(self.worst, loss)
        result = {"epoch": epoch, "loss": self.worst if math.isnan(loss) else loss}
        if math.isinf(result["loss"]):
            return False
        decision = self.scheduler.on_trial_result(self.running[trial], result)
        return decision == "CONTINUE" and not is_last and not math.isnan(loss)


LIBRARIES = ["numpy", "optuna"]
ARMS = {"Optuna, TPE + Hyperband": partial(search, TpeWithHyperband)}
if find_spec("syne_tune"):
    LIBRARIES += ["syne-tune"]
    ARMS["Syne Tune, ASHA + CQR"] = partial(search, AshaWithCqr)
