import json
import os

import pytest

from tunekit.experiment.schema import json_schema


@pytest.mark.slow
@pytest.mark.slow
def test_the_starter_passes_its_check_from_another_folder(project):
    home = project.root / "première recherche"
    long_temp = project.root / ("t" * 150)
    long_temp.mkdir()

    assert "tunekit check 'première recherche/exp.yaml'" in project.run("init", home.name).stdout
    output = project.run("check", home / "exp.yaml", env=os.environ | {"TMPDIR": str(long_temp)}).stdout

    assert "restored in a new process" in output
    assert "warning" not in output
    assert json.loads((home / "experiment.schema.json").read_text()) == json_schema()
    assert list(long_temp.glob("tunekit-*")) == []


def test_nothing_is_overwritten(project):
    (project.root / "train.py").write_text("mine")

    assert "train.py already exists, so nothing was written" in project.run("init", expect=2).stderr
    assert "cannot write to train.py" in project.run("init", "train.py", expect=2).stderr
    assert {path.name: path.read_text() for path in project.root.iterdir()} == {"train.py": "mine"}
