"""A trial of format 3 ran in a mirror with links into the project. A kill has left one, which a resume clears."""

import json
import os

import pytest

from support.sources import contents, held, write

PROJECT = {"images/a": "mine", "out/model": "mine", "notes": "mine", "data/set": "mine"}


def leave_a_mirror(trial_folder, root, at):
    inside = at / root.relative_to("/")
    write(inside, {"notes": "mine", "own/model": "5", "../above": "30"})
    os.utime(inside / "notes", (1, 1))
    (inside / "images").symlink_to(f"/.{root}/images")
    (inside / "data").symlink_to(root / "data")
    # The trial has put a link of its own in place of a folder, in which the manifest still lists a copy.
    (inside / "out").symlink_to(root / "out")
    status = (root / "out/model").stat()
    manifest = {
        "root": str(root),
        "copies": {f"{root}/notes": [4, 1], f"{root}/out/model": [4, int(status.st_mtime)]},
        "links": [f"{root}/images", f"{root}/data"],
        "folders": [str(folder) for folder in (root / "out", root, *root.parents)],
    }
    (at / ".placed").write_text(json.dumps(manifest))
    (trial_folder / "work").symlink_to(f"mirror{root}")


@pytest.mark.parametrize("was_importing", [False, True])
def test_the_trial_keeps_its_files_and_no_link_is_followed(bench, root, was_importing):
    source = "import os\ndef train(config): return sum(int(open(name).read()) for name in config['names'])"
    write(root, PROJECT | {"train.py": source})
    code, before = held(root), contents(root)
    trial = bench.run(code, config={"names": []}, epochs=1)
    folder, alias = bench.folder.trial(trial.id), bench.folder.path / ".import-0123abcd"
    leave_a_mirror(folder, root, alias if was_importing else folder / "mirror")
    if was_importing:
        (folder / "mirror").symlink_to(alias)

    bench.run(code, config={"names": ["own/model", "../above"]}, epochs=2, resume=trial)

    assert (trial.scores[-1].value, contents(root)) == (35, before)
    assert set(bench.folder.workdir(trial.id).entries()) == {"own", "own/model", "out", "..", "../above"}
    assert not [*folder.glob("mirror*"), *bench.folder.path.glob(".import-*")]
