"""A program's output and logs are read rightly, or not at all."""

import pytest

from tunekit.spec.axis import Axis
from tunekit.supervision.programs.files import FileReader
from tunekit.supervision.programs.grammar import Ambiguous, parse
from tunekit.supervision.programs.output import OutputReader
from tunekit.training.protocol import Report


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("Epoch [3/10] train_loss=2, loss: 1.5e-1", {"epoch": 3, "train_loss": 2, "loss": 0.15}),
        ("{'loss': '0.5', 'epoch': 1.0}", {"loss": 0.5, "epoch": 1}),
        ('{"loss": 1, "val": {"acc": 2}, "note": "x"}', {"loss": 1, "val/acc": 2}),
        ("loss: 9,000.5", {"loss": 9000.5}),
        ("loss=1,acc=2", {"loss": 1, "acc": 2}),
        ("loss: tensor(0.9, grad_fn=<Mean>)", {"loss": 0.9}),
        ("loss=0.5 time/epoch: 12s", {"loss": 0.5, "time/epoch": 12}),
        ("loss: 1 val loss: 2", {"loss": 1}),
        ("starting, best loss: inf", None),
        ("train_loss=3 and the loss is falling", None),
    ],
)
def test_lines_with_the_objective_are_reports(line, metrics):
    parsed = parse(line, "loss", "epoch")

    assert (parsed and parsed.metrics) == metrics


def test_a_name_may_have_several_words():
    assert parse("iter 250: train loss 1.9, val loss 2.1", "val loss", "step").metrics == {"step": 250, "val loss": 2.1}


def read(text, size=7):
    """In pieces, as a pipe may give it. Returns the reports' epochs and losses, and the kinds of the warnings."""
    reader, data = OutputReader("loss", Axis(2), None), text.encode()
    news = [each for at in range(0, len(data), size) for each in reader.read(data[at : at + size], False)]
    news += reader.read(b"", True)
    reports = [(each.metrics.get("epoch"), each.metrics["loss"]) for each in news if isinstance(each, Report)]
    return reports, {each.kind for each in news if not isinstance(each, Report)}


@pytest.mark.parametrize("text", ["Train loss: 1 Test loss: 2", "Train loss: 1\nTest loss: 2", "loss=0,5", "loss=1.2k"])
def test_what_can_be_read_in_two_ways_is_refused(text):
    with pytest.raises(Ambiguous):
        read(text)


def test_a_bar_that_lags_gives_the_last_value_of_each_epoch():
    bar = ["0: 100%|#| 2/2 loss=9", "1: 0%| | 0/2 loss=9", "1: 100%|#| 2/2 loss=9", "1: 100%|#| 2/2 loss=4"]

    assert read("".join(f"\rEpoch {state}" for state in bar)) == ([(0, 9), (1, 4)], {"progress_lines"})


def test_lines_for_each_batch_belong_to_the_epoch_above_them():
    text = "Epoch 1/2\r\n(1/2) loss: 4\r\n(2/2) loss: 3\r\nEpoch 2/2\r\n(1/2) loss: 2\r\n(2/2) loss: 1\r\n"

    assert read(text) == ([(1, 3), (2, 1)], {"progress_lines"})


def test_a_total_that_is_not_the_searchs_brings_a_warning():
    assert read("epoch 1/10 loss=1\n") == ([(1, 1)], {"own_total"})


def rows(reader):
    return [report.metrics for report in reader.read(False)]


def test_a_sparse_csv_is_followed_while_it_grows_and_is_rewritten(tmp_path):
    reader, path = FileReader("csv", f"{tmp_path}/version_*/m.csv", "val", "epoch"), tmp_path / "version_0" / "m.csv"
    path.parent.mkdir()
    path.write_text("epoch,step,train,val\n0,4,2.5,\n0,9,,0.5\n1,19,,0.")
    assert rows(reader) == [{"epoch": 0, "train": 2.5, "val": 0.5}]

    path.write_text("epoch,new,step,train,val\n0,,4,2.5,\n0,,9,,0.5\n1,,19,,0.25\n1,7,19,,\n")
    assert rows(reader) == [{"epoch": 1, "new": 7, "val": 0.25}]
    assert rows(reader) == []


def test_a_program_that_starts_its_log_over_is_read_from_the_start(tmp_path):
    (path := tmp_path / "m.csv").write_text("val\n3\n2\n")
    reader = FileReader("csv", str(path), "val", "epoch")
    path.write_text("val\n3\n")

    assert rows(reader) == [{"val": 3}]


@pytest.mark.parametrize(("unit", "steps", "count"), [("epoch", (0, 1), "epoch"), ("step", (50, 100), "step")])
def test_tensorboard_events_are_read_as_they_come(tmp_path, unit, steps, count):
    from tensorboardX import SummaryWriter

    reader = FileReader("tensorboard", str(tmp_path), "val/loss", unit)
    for step in steps:
        with SummaryWriter(str(tmp_path / "run"), filename_suffix=str(step)) as writer:
            writer.add_scalar("val/loss", 0.3, step)
            writer.add_text("note", "no number", step)
        assert rows(reader) == [{count: step, "val/loss": 0.3}]
