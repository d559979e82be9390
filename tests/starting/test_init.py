"""`tunekit init -- COMMAND` on real programs, and a search of what it writes."""

import textwrap

import pytest

from tunekit.basics.errors import InputError
from tunekit.cli import init
from tunekit.experiment.document import parse_document
from tunekit.experiment.reader import read_experiment

pytestmark = pytest.mark.slow

TRAINING = """
import math
for epoch in range(1, epochs + 1):
    loss = (math.log10(lr) + 2.5) ** 2 + 1 / epoch
    print(f"Train Epoch: {epoch} [64/640 (10%)]\\tLoss: {loss / 2:.4f}")
    print(f"Test set: Average loss: {loss:.6f}, took 0.2 s")
"""
ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-l", "--learning-rate", type=float, default=0.001)
parser.add_argument("--weight-decay", type=float, default=0)
parser.add_argument("--epochs", type=int, default=14)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--num-workers", type=int, default=4)
parser.add_argument("--master-port", type=int, default=29500)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--data")
args = parser.parse_args()
lr, epochs = args.learning_rate, args.epochs
"""
CLICK = """
import click
@click.command()
@click.option("--lr", default=0.001)
@click.option("--epochs", default=3)
def main(lr, epochs):
    return lr, epochs
lr, epochs = main(standalone_mode=False)
"""
TYRO = """
import dataclasses, tyro
@dataclasses.dataclass
class Args:
    learning_rate: float = 0.001
    num_epochs: int = 3
args = tyro.cli(Args)
lr, epochs = args.learning_rate, args.num_epochs
"""
HYDRA = """
import hydra
found = []
@hydra.main(config_path=".", config_name="conf", version_base="1.3")
def main(config):
    found.append(config)
main()
lr, epochs = found[0].optim.lr, found[0].max_epochs
"""
CONFIG_FILE = """
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    config = tomllib.load(file)
lr, epochs = config["optim"]["lr"], config["max_epochs"]
"""
WANDB = """
import wandb
wandb.init(config={"lr": 0.001, "epochs": 3}, mode="disabled")
lr, epochs = wandb.config.lr, wandb.config["epochs"]
"""


def initialized(folder, source, *arguments, seconds=60):
    (folder / "train.py").write_text(textwrap.dedent(source))
    init.write_for_a_command(["python", "train.py", *arguments], folder, seconds)
    return parse_document((folder / "exp.yaml").read_text(), "exp.yaml").value


def test_it_writes_what_a_careful_person_would(tmp_path):
    written = initialized(tmp_path, ARGPARSE + TRAINING, "--data", "my data", "-l", "0.002", "--epochs=4")

    assert written["command"]["run"] == "python train.py --data 'my data' --epochs={epochs} --seed={seed}"
    assert (written["metric"], written["mode"], written["epochs"]) == ("test_average_loss", "min", 4)
    assert written["space"] == {
        "learning-rate": {"loguniform": [0.0002, 0.02]},
        "weight-decay": {"loguniform": [1e-6, 1e-2]},
    }
    assert (written["defaults"], written["command"]["false_flags"]) == (
        {"learning-rate": 0.002, "weight-decay": 0},
        "no",
    )
    text = (tmp_path / "exp.yaml").read_text()
    assert ("# batch-size: {int: [32, 128]}" in text, "workers" in text, "port" in text) == (True, False, False)


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize("parser", [ARGPARSE, CLICK, TYRO, HYDRA, CONFIG_FILE, WANDB], ids=lambda text: text.split()[1])
def test_a_search_of_the_written_file_finds_a_better_rate_than_the_scripts_own(project, parser):
    (project.root / "conf.yaml").write_text("optim: {lr: 1e-3}\nmax_epochs: 3\n")
    (project.root / "base.TOML").write_text("max_epochs = 3\n[optim]\nlr = 0.001\n")
    arguments = {ARGPARSE: ["--epochs", "3"], CONFIG_FILE: ["base.TOML"]}.get(parser, [])
    written = initialized(project.root, parser + TRAINING, *arguments)
    name = next(iter(written["space"]))

    project.search("--set", "trials=2", "--set", "mlflow=false", "--set", f"start_with=[{{{name}: 0.00316}}]")

    status = project.status()
    assert (status["best"]["id"], status["best"]["epochs"]) == (1, 3)
    assert status["defaults"]["gain"] == pytest.approx(0.25, abs=1e-3)


def test_it_prefers_a_log_changes_nothing_and_tells_downloads_from_old_results(tmp_path):
    source = """
        import argparse, os, time
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.1)
        parser.add_argument("--max-steps", type=int, default=300)
        args = parser.parse_args()
        for folder in ("data", "datasets", f"logs/run-{time.time()}"):
            os.makedirs(folder, exist_ok=True)
            open(f"{folder}/file.bin", "w").close()
        open("model.pt", "w").write("new")
        with open(f"{folder}/metrics.csv", "w") as log:
            print("step,train/loss,val/loss,val/acc", file=log)
            for step in (100, 200, 300):
                print(f"{step},0.5,0.6,0.7", file=log)
                print(f"step {step}: val_acc=0.7")
    """
    (tmp_path / "model.pt").write_text("old")

    written = initialized(tmp_path, source)

    assert (written["metric"], written["mode"], written["steps"]) == ("val/acc", "max", 300)
    assert written["command"]["metrics"] == {"csv": "logs/*/metrics.csv"}
    assert (written["shared"], written["ignore"]) == (["data", "datasets"], ["/model.pt"])
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "model.pt", "exp.yaml", "experiment.schema.json"}
    assert (tmp_path / "model.pt").read_text() == "old"
    with pytest.raises(InputError, match="already exists"):
        initialized(tmp_path, source)


ENDLESS = """
    import itertools, time
    for count in itertools.count():
        print("train loss 0.5, quality 3")
        time.sleep(0.1)
"""


def test_what_it_cannot_choose_is_a_gap_that_a_search_refuses(tmp_path):
    written = initialized(tmp_path, ENDLESS, seconds=2)

    assert [key for key, value in written.items() if value == "???"] == ["metric", "mode", "epochs", "space"]
    with pytest.raises(InputError, match=r"exp.yaml:\d+: metric: is a gap"):
        read_experiment(tmp_path / "exp.yaml")


def test_at_a_terminal_it_asks(tmp_path, monkeypatch):
    answers = iter(["train_loss", "7"])
    monkeypatch.setattr(init, "_ask", lambda question, likely: next(answers))

    written = initialized(tmp_path, ENDLESS, seconds=2)

    assert (written["metric"], written["mode"], written["epochs"]) == ("train_loss", "min", 7)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("print('waiting for the data'); import time; time.sleep(99)", r"no metric in 2 s\s+\| waiting for the data"),
        ("print('done')", "has ended without showing a metric"),
    ],
)
def test_a_command_that_fails_hangs_or_shows_no_metric_gets_the_cause(tmp_path, source, cause):
    with pytest.raises(InputError, match=cause):
        initialized(tmp_path, source, seconds=2)

    assert not (tmp_path / "exp.yaml").exists()


def test_the_command_takes_the_words_after_two_hyphens(project):
    (project.root / "train.py").write_text(CLICK + TRAINING)

    assert "wrote exp.yaml" in project.run("init", "--time", "1m", "--", "python", "train.py", "--epochs", "2").stdout
    assert read_experiment(project.root / "exp.yaml").epochs == 2


def test_of_a_program_with_its_own_parser_the_numbers_in_the_command_are_searched(tmp_path):
    source = "import sys\nlr, epochs = float(sys.argv[2]), int(sys.argv[3][9:])" + TRAINING

    written = initialized(tmp_path, source, "--lr", "1e-3", "--epochs=3", "--name", "x")

    assert written["command"]["run"] == "python train.py --name x --epochs={epochs}"
    assert (written["space"], written["epochs"]) == ({"lr": {"loguniform": [1e-4, 1e-2]}}, 3)


def test_an_option_of_both_the_file_and_the_parser_is_set_in_both(tmp_path):
    (tmp_path / "c.json").write_text('{"optim": {"learning_rate": 0.5}, "epochs": 99}')

    written = initialized(tmp_path, ARGPARSE + TRAINING, "--data", "c.json", "-l", "0.002", "--epochs=2")

    assert written["command"]["run"].endswith("c.json --epochs={epochs} --learning-rate={config.optim.learning_rate}")
    assert (written["defaults"], written["epochs"]) == ({"optim.learning_rate": 0.002}, 2)


def test_an_option_goes_before_a_subcommand_and_keeps_to_its_choices(tmp_path):
    more = 'parser.add_argument("--dropout", type=float, default=0.1, choices=[0.0, 0.1])\n'
    more += 'parser.add_subparsers().add_parser("fit")\nargs = '

    written = initialized(tmp_path, ARGPARSE.replace("args = ", more) + TRAINING, "--epochs=2", "fit")

    assert written["command"]["run"].endswith("--dropout={config.dropout} --seed={seed} fit")
    assert written["space"]["dropout"] == {"choice": [0.0, 0.1]}


def test_a_path_into_the_project_leads_to_no_file_of_the_users_and_the_validation_log_is_chosen(tmp_path):
    source = ARGPARSE + 'for split in "a_train", "eval": open(f"{args.data}/{split}.csv", "w").write("loss\\n2\\n1\\n")'
    (tmp_path / "eval.csv").write_text("mine")

    written = initialized(tmp_path, source, f"--data={tmp_path}", "--epochs=2")

    assert (written["command"]["metrics"], (tmp_path / "eval.csv").read_text()) == ({"csv": "eval.csv"}, "mine")
    assert str(tmp_path) not in written["command"]["run"]


def test_a_secret_is_not_written(tmp_path, capsys):
    source = ARGPARSE.replace("--data", "--hf-token") + TRAINING

    written = initialized(tmp_path, source, "--hf-token", "hunter2hunter2", "--epochs=2")

    assert written["command"]["run"] == "???"
    assert "hunter2" not in (tmp_path / "exp.yaml").read_text() + capsys.readouterr().out
    with pytest.raises(InputError, match="is a gap"):
        read_experiment(tmp_path / "exp.yaml")
