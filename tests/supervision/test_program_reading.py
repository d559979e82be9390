"""A program's output and logs are read rightly, or not at all."""

import math

import pytest

from tunekit.model.axis import Axis
from tunekit.programs.files import FileReader
from tunekit.programs.grammar import Ambiguous, parse
from tunekit.programs.output import OutputReader
from tunekit.protocol.attempt import Report, Summary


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
        ("epoch 2 took 2 min loss=0.3", {"epoch": 2, "loss": 0.3}),
        ("epoch 2 min loss=0.3", None),
        ("loss=0.5 min loss=0.3", {"loss": 0.5}),
        ("starting, best loss: inf", None),
        ("train_loss=3 and the loss is falling", None),
    ],
)
def test_lines_with_the_objective_are_reports(line, metrics):
    parsed = parse(line, "loss", "epoch")

    assert (parsed and parsed.metrics) == metrics


def test_the_unit_of_a_time_is_no_part_of_the_name():
    assert read("epoch 1, 50 s loss=2\nepoch 2, 1.2 min loss=1\n") == ([(1, 2), (2, 1)], set())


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


@pytest.mark.parametrize(("total", "warns"), [(10, False), (20, True), (64, True)])
def test_a_shorter_total_that_is_a_hyperparameter_brings_none(total, warns):
    news = OutputReader("loss", Axis(30), None, [10, 64, [1]]).read(f"epoch 1/{total} loss=1".encode(), True)

    assert any(not isinstance(each, Report) for each in news) == warns


def rows(reader):
    return [report.metrics for report in reader.read(False)]


def test_a_sparse_csv_is_followed_while_it_grows_and_is_rewritten(tmp_path):
    reader, path = FileReader("csv", f"{tmp_path}/version_*/m.csv", "val", Axis(4)), tmp_path / "version_0" / "m.csv"
    path.parent.mkdir()
    path.write_text("epoch,step,train,val\n0,4,2.5,\n0,9,,0.5\n1,19,,0.")
    assert rows(reader) == [{"epoch": 0, "train": 2.5, "val": 0.5}]

    path.write_text("epoch,new,step,train,val\n0,,4,2.5,\n0,,9,,0.5\n1,,19,,0.25\n1,7,19,,\n")
    assert rows(reader) == [{"epoch": 1, "new": 7, "val": 0.25}]
    assert rows(reader) == []


def test_a_program_that_starts_its_log_over_is_read_from_the_start(tmp_path):
    (path := tmp_path / "m.csv").write_text("val\n3\n2\n")
    reader = FileReader("csv", str(path), "val", Axis(4))
    path.write_text("val\n3\n")

    assert rows(reader) == [{"val": 3}]


@pytest.mark.parametrize(("unit", "steps", "count"), [("epoch", (0, 1), "epoch"), ("step", (50, 100), "step")])
def test_tensorboard_events_are_read_as_they_come(tmp_path, unit, steps, count):
    from tensorboardX import SummaryWriter

    reader = FileReader("tensorboard", str(tmp_path), "val/loss", Axis(100, unit))
    for step in steps:
        with SummaryWriter(str(tmp_path / "run"), filename_suffix=str(step)) as writer:
            writer.add_scalar("val/loss", 0.3, step)
            writer.add_text("note", "no number", step)
        assert rows(reader) == [{count: step, "val/loss": 0.3}]


def scores(reader, is_last=True):
    reports = (report for report in reader.read(is_last) if not isinstance(report, Summary))
    return [(report.metrics.get("epoch"), report.metrics["loss"]) for report in reports]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def reader_of(log, kind="csv"):
    return FileReader(kind, str(log), "loss", Axis(9))


@pytest.mark.parametrize(
    "text",
    [
        "epoch;loss;note\n1;0.5;a,b,c,d,e,f,g\n2;0.25;\n",
        "epoch\tloss\r\n1\t0.5\r\n2\t0.25",
        "\ufeffloss,epoch\n0.5,1\n0.25,2\n",
        "epoch,loss\n1,0.5\nepoch,aux,loss\n2,9,0.25\n",
        "epoch,loss\n1,0.5\n2,0.25\nepoch,accuracy\n3,0.9\n",
        "The loss, by epoch\n\nepoch;loss\n1;0.5\n;\n2;0.25\n;\n",
        'epoch, loss, note\n1, 0.5, "two\nlines"\n2, "0.25", x\n',
    ],
)
def test_tables_are_read_as_programs_write_them(log, text):
    reader = reader_of(log)
    log.write_bytes(text.encode())

    assert scores(reader) == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize(
    ("text", "said"),
    [("epoch;loss\n1;1,234\n", "`1,234`"), ("epoch,loss\n1,0,5\n", "`1,0,5`"), ("loss\ntensor(0.5)\n", "tensor")],
)
def test_a_cell_that_cannot_be_read_exactly_is_named(log, text, said):
    reader = reader_of(log)
    log.write_text(text)

    with pytest.raises(Ambiguous, match=said):
        reader.read(True)


@pytest.mark.parametrize("line", ['{"loss": nan}', "{'loss': 0.5}", '{"loss": 0.5},', '[{"loss": 0.5}]'])
def test_a_score_in_a_line_that_is_no_json_object_is_not_skipped(log, line):
    reader = reader_of(log, "jsonl")
    log.write_text(f'# the loss\n{{"loss": 1}}\n{line}\n')

    with pytest.raises(Ambiguous, match="not a JSON object"):
        scores(reader)


def test_a_torn_line_is_no_part_of_what_a_restart_appends(log):
    log.write_text("epoch,loss\n1,0.5\n2,0.")
    reader = reader_of(log)
    with log.open("a") as file:
        file.write("2,0.25\n")

    assert scores(reader) == [(2, 0.25)]


def test_a_table_that_is_rewritten_with_changed_rows_gives_each_score_once(log):
    reader, seen = reader_of(log), []
    for rows_so_far in "1,0.30000000000000004,1\n", None, "1,0.3,0\n2,0.25,1\n":
        log.write_text(f"epoch,loss,is_best\n{rows_so_far}" if rows_so_far else "")
        seen += [epoch for epoch, _ in scores(reader, is_last=False)]

    assert seen == [1, 2]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("pattern", "diverged"),
    [("xx..", [3, 4]), ("..", [1, 2]), (".x.x..", [5, 6]), ("..x..x..", []), ("x..x..", []), ("xx.x...x....", [])],
)
def test_an_empty_cell_is_nan_where_a_score_was_due(log, kind, pattern, diverged):
    import pandas

    reader = reader_of(log, kind)
    table = pandas.DataFrame(
        [{"epoch": n, "train": 1, "loss": 1 if mark == "x" else math.nan} for n, mark in enumerate(pattern, 1)]
    )
    table.to_csv(log) if kind == "csv" else table.to_json(log, orient="records", lines=True)

    assert [epoch for epoch, loss in scores(reader) if math.isnan(loss)] == diverged


def test_rows_of_other_metrics_have_no_missing_score(log):
    reader = reader_of(log)
    log.write_text("epoch,step,test,train,loss\n0,4,,2,\n0,9,,,0.5\n1,14,,1,\n1,19,,,0.25\n2,20,0.3,,\n")

    assert scores(reader) == [(0, 0.5), (1, 0.25)]


@pytest.mark.parametrize(("curve", "expected"), [([3, 2], [(0, 3), (1, 2)]), ([], [(0, 7)])])
def test_add_hparams_counts_only_if_nothing_else_has_the_objective(log, curve, expected):
    from tensorboardX import SummaryWriter

    reader = reader_of(log, "tensorboard")
    with SummaryWriter(str(log)) as writer:
        writer.add_hparams({"lr": 1}, {"loss": 7})
        early = scores(reader, is_last=False)  # Its file is flushed long before the curve's.
        for epoch, loss in enumerate(curve):
            writer.add_scalar("loss", loss, epoch)

    assert (early, scores(reader)) == ([], expected)
