"""The working folder's contract, on random projects with random operations.

Each project is made twice. In one, the operations run by hand. In the other they run as a trial, which may be killed
and restarted. Both must see the same and leave the same, and the second project must stay as it was.
`TUNEKIT_CONTRACT_SEEDS=0:500` runs other seeds.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ordinary_user
from support.sources import held
from tunekit.workspace import namespace

SEEDS = range(*map(int, os.environ.get("TUNEKIT_CONTRACT_SEEDS", "0:12").split(":")))
ROUNDS = 3
NAMES = ["f{}", "f{}.txt", "f {}.csv", "f{}é,:.bin", "f{}.yaml"]


class RandomProject:
    def __init__(self, seed, home, has_ignored_files):
        draw = self.draw = random.Random(seed)
        self.home, self.root = home, home / "project"
        self.has_git, is_nested, has_data = (draw.random() < 0.5 for _ in range(3))
        self.directory = self.root / "exp" if is_nested else self.root
        self.settings = {"ignore": ["*.ckpt", "scratch/"], "inputs": ["f*"]}
        self.settings |= {"root": ".."} if is_nested and not self.has_git else {}
        self.corpus = os.path.relpath(home / "corpus", self.directory)
        self.tops = [".." if is_nested else ".", self.corpus]
        folders = [*self._fill(self.directory, 2), *self._fill(self.root, 1), *self._fill(home / "corpus", 1)]
        elsewhere = self._fill(home / "elsewhere", 1)
        for number in range(4):
            link, target = draw.choice(folders) / f"link{number}", draw.choice(draw.choice([folders[1:], elsewhere]))
            target = target / "f0" if draw.random() < 0.4 or target in (self.root, *link.parents) else target
            link.symlink_to(target if draw.random() < 0.5 else os.path.relpath(target, link.parent))
        (self.directory / "empty").mkdir()
        if has_data:
            (self.directory / "data" / "set").mkdir(parents=True)
            (self.directory / "data" / "table").write_text("rows")
        if has_ignored_files:
            (self.directory / "scratch").mkdir()
            for path in (self.directory / "scratch" / "old", draw.choice(folders) / "old.ckpt"):
                path.write_text("ignored")
        else:
            draw.choice(folders)
        shutil.copy(Path(__file__).with_name("code") / "operations.py", self.directory)
        if self.has_git:
            (self.root / ".gitignore").write_text("*.ckpt\nscratch/\n__pycache__/\nlink*\ndata/\n")
            commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm first"
            subprocess.run(commit, shell=True, cwd=self.root, check=True)

    def _fill(self, folder, depth):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ["f0", *(self.draw.choice(NAMES).format(number) for number in range(1, self.draw.randint(1, 4)))]:
            (folder / name).write_text(f"data of {name}\n" * self.draw.randint(1, 3))
            (folder / name).chmod(self.draw.choice([0o644, 0o644, 0o755]))
        inner = [f"d{number}" for number in range(self.draw.randint(1, 2) if depth else 0)]
        return [folder, *(each for name in inner for each in self._fill(folder / name, depth - 1))]

    def plan(self, seed):
        return {"seed": seed, "tops": self.tops, "has_git": self.has_git, "notes": f"{self.home}-notes"}

    def seen(self):
        return [
            step for number in range(ROUNDS) for step in json.loads(Path(f"{self.home}-notes.{number}").read_text())
        ]

    def state(self):
        """By name, each entry's contents and the time of its last change."""
        paths = (Path(folder, name) for folder, folders, files in os.walk(self.home) for name in folders + files)
        return {os.path.relpath(path, self.directory): (contents(path), path.lstat().st_ctime_ns) for path in paths}


def contents(path):
    return "link" if path.is_symlink() else "folder" if path.is_dir() else path.read_bytes()


def only(state, is_wanted):
    return {name: entry[0] for name, entry in state.items() if is_wanted(name)}


def is_shared(name):
    return name.split("/")[0] == "data"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_trial_sees_and_leaves_what_a_run_by_hand_does_and_the_project_stays(bench, tmp_path, each_way, seed):
    by_hand, project = (RandomProject(seed, tmp_path / name, name == "mine") for name in ("hand", "mine"))
    hand_before, before = by_hand.state(), project.state()
    time.sleep(0.02)  # File times are this coarse.
    for each in (by_hand, project):
        Path(f"{each.home}-plan").write_text(json.dumps(each.plan(seed)))
    subprocess.run([sys.executable, "-B", "operations.py", f"{by_hand.home}-plan"], cwd=by_hand.directory, check=True)

    if seed % 3:
        form = {"trainable": "operations.py:train", "space": {"corpus": project.corpus}}
        config = project.plan(seed) | {"killed_in": seed % 4}
    else:
        form, config = {"command": f"python operations.py {project.home}-plan {project.corpus}"}, {}
    code = held(project.directory, snapshot=tmp_path / "snapshot", **project.settings, **form)
    trial = bench.run(code, config=config, epochs=ROUNDS, spawn=seed % 6 == 5, import_once=seed % 2 == 0)

    assert trial.status == "completed", trial.incidents
    for (operation, seen), (wanted_operation, wanted) in zip(project.seen(), by_hand.seen(), strict=True):
        assert operation == wanted_operation
        for name in seen | wanted:
            assert seen.get(name) == wanted.get(name), (name, operation)
    after, hand_after = project.state(), by_hand.state()
    assert only(after, lambda name: not is_shared(name)) == only(before, lambda name: not is_shared(name))
    assert only(after, is_shared) == only(hand_after, is_shared)

    def was_changed_by_hand(name):
        is_the_same_folder = hand_after[name][0] == hand_before.get(name, [None])[0] == "folder"
        is_ours = not is_shared(name) and ".git" not in name.split("/")
        return is_ours and not is_the_same_folder and hand_after[name] != hand_before.get(name)

    left = {name: contents(path) for name, path in bench.folder.workdir(trial.id).entries().items()}
    changed = only(hand_after, was_changed_by_hand)
    assert {name: left.get(name) for name in changed} == changed
    assert {name for name, entry in left.items() if entry != "folder"} <= changed.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("namespaces", "ways"), [("allowed", "copy or overlay"), ("forbidden", "mounts")])
def test_it_holds_for_an_ordinary_user(tmp_path, namespaces, ways):
    """If namespaces are forbidden, nothing is pretended: the kernel itself refuses them."""
    if namespaces == "allowed" and (reason := namespace.why_no_mounts()):
        pytest.skip(reason)
    tests = [__file__, "-k", f"by_hand and ({ways})", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    command = ordinary_user.command(namespaces, sys.executable, "-m", "pytest", *tests)
    seeds = {"TUNEKIT_CONTRACT_SEEDS": f"{SEEDS.stop}:{SEEDS.stop + len(SEEDS) // 2}"}

    done = subprocess.run(command, env=os.environ | seeds, capture_output=True, text=True, timeout=170)

    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
