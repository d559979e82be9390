from pathlib import Path

import nbformat
import pytest

import tunekit
from support.kernel import kernel_in, last_display

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("notebooks")]

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Runs a notebook's cells in an emptied namespace. The kernel is shared, so only the first starts Ray."""
    folder = tmp_path_factory.mktemp("notebooks")
    with kernel_in(folder) as kernel:

        def execute(name):
            kernel.run("%reset -f")
            cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
            outputs = [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]
            assert [content for cell in outputs for kind, content in cell if content.get("name") == "stderr"] == []
            return outputs, kernel, folder / "runs"

        yield execute


def plots_in(outputs):
    shown = [content.get("data", {}) for cell in outputs for _, content in cell]
    return [data["application/vnd.plotly.v1+json"] for data in shown if "application/vnd.plotly.v1+json" in data]


def test_a_first_search(execute):
    outputs, kernel, _ = execute("1-first-search")

    assert kernel.value("accuracy(model)") == kernel.value("result.best.score") > 0.9
    assert "it has run its 16 trials" in last_display(outputs[2])["text/html"]
    assert len(plots_in(outputs)) == 1


def test_a_hung_trial(execute):
    outputs, _, runs = execute("2-a-hung-trial")

    assert "in next_batch" in last_display(outputs[1])["text/html"]
    result = tunekit.load(runs / "hung")
    assert list(result.incidents.cause) == ["hung", "hung"]
    assert result.incidents.location.str.fullmatch(r"In\[\d+\]:7 in next_batch").all()
    assert (result.best.config, result.best.status, result.best.epochs) == ({"batch_size": 128}, "completed", 5)
    assert "the training code has changed" in last_display(outputs[4])["text/html"]


def test_analysing_results(execute):
    outputs, kernel, runs = execute("3-analysing-results")

    assert [bool(plot["data"]) for plot in plots_in(outputs)] == [True] * 4
    assert kernel.value("len(study.trials)") == 48
    assert (runs / "linear" / "report.html").exists()
    assert (runs / "linear-tables" / "history.parquet").exists()
