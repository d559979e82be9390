"""What Python shows of a search names calls and keywords, and not the command's flags."""

import shutil
from pathlib import Path

import tunekit

INTERRUPTED = Path(__file__).parents[1] / "formats" / "2-killed-extending"


def test_a_report_from_python_says_how_to_resume_in_python(tmp_path):
    project = shutil.copytree(INTERRUPTED, tmp_path / "project")

    page = tunekit.load(project / "search").report().read_text()

    assert ("make the same call again" in page, "run the same command again" in page) == (True, False)
