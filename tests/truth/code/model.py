"""A model whose state is the list of all its turns, so that any copy of it shows which training it came from."""

import json
import os
import re
import signal
import time
import zlib

VERSION = 0
OUTSIDE = ""  # An absolute path, for the ledger, the traits and the faults.
OUT = os.path.abspath("out")


class Model:
    def __init__(self, config, seed, folder, version, read_length):
        with open(f"{OUTSIDE}/traits.json") as file:
            self.traits = json.load(file)
        search, trial = re.search(r"/runs/([^/]+)/trials/(\d+)/", f"{folder}/").groups()
        self.state, self.habits = {"turns": []}, self.traits["habits"]
        self.stops_at = self.traits["stops_at"].get(str(config["x"]))
        self.unbeatable = -9 if self.traits["mode"] == "min" else 9
        self._x, self._ledger = config["x"], f"{OUTSIDE}/ledger/{search}.{int(trial)}"
        self._attempt = _count_attempt(self._ledger)
        self._origin = {
            "config": repr(dict(sorted(config.items()))),
            "seed": seed,
            "version": VERSION + version,
            "length": read_length() if self.traits["reads_length"] else None,
        }
        self.cost = round(_noise("cost", self._x) + 0.3 * _noise(self._x, seed), 6)
        os.makedirs(OUT, exist_ok=True)
        self._write("start", **self._origin)

    def train(self, position, error=0):
        self._fail_if_asked(position)
        turns, traits = self.state["turns"], self.traits
        luck = _noise(self._origin, position, turns[-1:], 0 if traits["repeatable"] else self._attempt)
        loss = round(0.5 * _noise(self._x) + 0.5 * luck + 0.3 / position + error, 6)
        if position >= traits["nan_from"].get(str(self._x), position + 1):
            self._write("fault", kind="nan")
            return float("nan")
        if str(self._x) in traits["nan_from"]:
            loss -= 0.5  # A rate that is too high leads at first.
        value = round(loss if traits["mode"] == "min" else 2 - loss, 6)
        turns.append({"position": position, "value": value, "cost": self.cost, **self._origin})
        self._write("turn", turns=turns)
        _save(turns, f"{OUT}/latest.json")
        with open(f"{OUT}/latest.json") as file:  # As early stopping loads its best weights again.
            assert json.load(file) == turns
        return value

    def count(self, position):
        """Return what the code's own loop calls this turn."""
        unit = self.traits["axis"][:-1]
        counts = {"from 1": position, "from 0": position - 1, "in folds": (position - 1) % 2 + 1}
        return {unit: counts[self.traits["counts"]]} if self.traits["counts"] else {}

    def finish(self):
        """This is the work after the loop, which has position 0 for the faults."""
        self._fail_if_asked(0)
        _save(self.state["turns"], f"{OUT}/final.json")
        self.note("end")

    def note(self, what):
        self._write(what, turns=self.state["turns"])

    def _fail_if_asked(self, position):
        for name in sorted(os.listdir(f"{OUTSIDE}/faults")):
            kind, at, _ = name.split("-")
            if int(at) == position and _take(f"{OUTSIDE}/faults/{name}"):
                self._write("fault", kind=kind, position=position)
                if kind == "hang":
                    time.sleep(600)
                if kind == "hardware":
                    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
                if kind == "crash" and self.traits["shares_a_gpu"]:
                    raise RuntimeError("CUDA error: out of memory")
                if kind == "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ValueError("a bug in the training code")

    def _write(self, what, **fields):
        with open(f"{self._ledger}.{self._attempt}", "a") as file:
            file.write(json.dumps({"what": what, **fields}) + "\n")


def _count_attempt(ledger):
    attempt = 1
    while os.path.exists(f"{ledger}.{attempt}"):
        attempt += 1
    return attempt


def _noise(*causes):
    number = zlib.crc32(json.dumps(causes, sort_keys=True).encode())
    return pow(number + 2, 65537, 1_000_003) / 1_000_003  # A checksum alone is too regular.


def _take(path):
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def _save(value, path):
    with open(f"{path}.new", "w") as file:
        json.dump(value, file)
    os.replace(f"{path}.new", path)
