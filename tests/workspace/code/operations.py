"""Training code that does random things to files by relative paths, from Python and from a shell.

It writes down all that it sees, in a file outside the project. The same seed gives the same operations for as long as
it sees the same files.
"""

import glob
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

ROUNDS, OPERATIONS = 3, 8
HERE = Path(__file__).resolve().parent
NOT_TOUCHED = {".git", ".gitignore", "__pycache__", "operations.py", "exp", "data"}


def shell(script, *arguments):
    done = subprocess.run(["sh", "-c", script, "sh", *map(str, arguments)], capture_output=True, errors="replace")
    return [done.returncode, sorted(done.stdout.splitlines())]


def entries(tops):
    found = []
    for top in tops:
        for folder, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
            found += [os.path.relpath(os.path.join(folder, name)) for name in folders + files if name != ".git"]
    return sorted(found)


def describe(path):
    if os.path.islink(path):
        return ["link", os.path.exists(path) and os.path.relpath(os.path.realpath(path))]
    if os.path.isdir(path):
        return ["folder"]
    if path.startswith("data/"):  # To read a shared file and then add to it would raise a question.
        return ["shared file", os.path.getsize(path)]
    return ["file", os.stat(path).st_mode & 0o777, Path(path).read_bytes().hex()]


def look(tops, has_git):
    """Every common way to list files."""
    pruned = r"\( -name .git -o -name __pycache__ \) -prune -o"
    return {
        **{f"os.walk: {path}": describe(path) for path in entries(tops)},
        "rglob": sorted(str(path) for path in Path().rglob("f*") if ".git" not in path.parts),
        "glob": sorted(glob.glob("*/*/f*") + glob.glob("*/f*")),
        "find": shell(f'find "$@" {pruned} -type f -print', *tops),
        # git would trust a file's times for up to a second, unless its index is read anew.
        "git": has_git
        and shell("git read-tree HEAD && git status --porcelain --untracked-files=all && git log --format=%s"),
    }


def write_through_resolve(file, folder, new):
    Path(file).resolve().write_text("resolved")


def write_through_the_module(file, folder, new):
    (HERE / file).write_text("through __file__")


def append(file, folder, new):
    with open(file, "a") as opened:
        opened.write("more")


def overwrite_in_place(file, folder, new):
    status = os.stat(file)
    with open(file, "r+b") as opened:
        opened.write(b"X")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def write_after_chdir(file, folder, new):
    os.chdir(folder)
    try:
        Path(new).write_text("after chdir")
    finally:
        os.chdir(HERE)


def replace_atomically(file, folder, new):
    Path(file).with_name(new).write_text("replaced")
    os.replace(Path(file).with_name(new), file)


def write_a_database(file, folder, new):
    with sqlite3.connect(f"{folder}/{new}") as database:
        database.execute("create table if not exists rows (a)")
    database.close()


def make_again(file, folder, new):
    shutil.rmtree(Path(folder).resolve())
    os.makedirs(os.path.realpath(folder))
    Path(folder, new).write_text("in a folder that was made again")


def make_a_folder_of_a_file(file, folder, new):
    os.remove(file)
    os.makedirs(f"{file}/{new}")


def make_a_file_of_a_folder(file, folder, new):
    shutil.rmtree(folder)
    Path(folder).write_text("was a folder")


def use_the_shared_folder(file, folder, new):
    os.makedirs("data/downloads", exist_ok=True)
    Path("data/downloads", new).write_text("downloaded")
    append("data/table", folder, new)
    Path("data/../f0").write_text("beside the shared folder")


IN_PYTHON = [
    write_through_resolve,
    write_through_the_module,
    append,
    overwrite_in_place,
    write_after_chdir,
    replace_atomically,
    write_a_database,
    make_again,
    make_a_folder_of_a_file,
    make_a_file_of_a_folder,
    use_the_shared_folder,
    lambda file, folder, new: os.remove(file),
    lambda file, folder, new: os.chmod(file, 0o700),
    lambda file, folder, new: os.truncate(file, 1),
    lambda file, folder, new: os.rename(file, Path(file).with_name(new)),
    lambda file, folder, new: os.mkdir(f"{folder}/{new}"),
    lambda file, folder, new: os.symlink(os.path.abspath(file), f"{folder}/{new}"),
    lambda file, folder, new: shutil.move(folder, new),
    lambda file, folder, new: Path(folder, "own.ckpt").write_text("its own, under an ignored name"),
    lambda file, folder, new: os.makedirs(f"scratch/{new}"),
]
IN_A_SHELL = [
    'echo shell > "$1"',
    'echo shell >> "$1"',
    'sed -i s/a/b/ "$1"',
    'rm -rf "$2"',
    'rm -rf "$2"/*',
    'cd -P "$2" && echo inside > "$3" && cat "$3"',
    'mv "$1" "$2/$3"',
    'cp -a "$2" "$3"',
    'find "$2" -type f -name "f*" -delete',
]


def run_a_round(plan, number):
    draw, seen = random.Random(f"{plan['seed']}-{number}"), []
    for step in range(OPERATIONS):
        paths = [path for path in entries(plan["tops"]) if NOT_TOUCHED.isdisjoint(Path(path).parts) and path != "."]
        file = draw.choice([path for path in paths if os.path.isfile(path)] or ["f0"])
        folder = draw.choice([path for path in paths if os.path.isdir(path)] or ["none"])
        operation, new = draw.choice(IN_PYTHON + IN_A_SHELL), f"n{'abc'[number]}{'abcdefgh'[step]}"
        try:
            result = shell(operation, file, folder, new) if isinstance(operation, str) else operation(file, folder, new)
        except OSError as error:
            result = type(error).__name__
        name = operation if isinstance(operation, str) else f"line {operation.__code__.co_firstlineno}"
        seen.append([[name, file, folder, new, result], look(plan["tops"], plan["has_git"])])
    Path(f"{plan['notes']}.{number}").write_text(json.dumps(seen))


def train(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        if trial.attempt == 1 and epoch == config["killed_in"]:
            os.kill(os.getpid(), signal.SIGKILL)
        run_a_round(config, epoch - 1)
        trial.report(loss=1 / epoch)


if __name__ == "__main__":
    for round_number in range(ROUNDS):
        run_a_round(json.loads(Path(sys.argv[1]).read_text()), round_number)
        print(f"epoch {round_number + 1} loss={1 / (round_number + 1)}")
