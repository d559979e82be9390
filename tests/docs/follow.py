"""Follow pages of the manual as a reader does: save their files, and run their commands and their Python.

The standard input has each page's blocks as JSON, and each page gets a folder in the working directory. To save time,
budgets are tiny, MLflow is off, and all searches share one private Ray and fork server, as those of a notebook do.
"""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import psutil

import tunekit
from tunekit import api
from tunekit.cli.main import app
from tunekit.runner import driver_process, processes
from tunekit.runner.search import Search

SMALL = {"trials": 1, "epochs": 2, "mlflow": False, "isolation": "spawn"}
SMALL_OPTIONS = {
    "search": "--set trials=1 --set epochs=3 --set mlflow=false",
    "confirm": "--top 1 --seeds 2",
    "retrain": "--set epochs=4",
}
CARTPOLE = "experiments/cartpole/exp.yaml"
"""It counts steps, not epochs."""
NOT_RUN = ("python3 -m venv", "source", "pip install", "tunekit ui")
"""tests/install and tests/review run what these do."""
CHECKED_ELSEWHERE = ("tutorial", "tunekit check exp.yaml\n")
"""tests/commands/test_init.py checks the starter, which takes seconds."""


def train(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        trial.report(val_loss=config["lr"] / epoch)


def keep_searches_small_and_warm():
    start, construct = api.start, Search.__init__
    tunekit.start = api.start = lambda trainable, **settings: start(trainable, **settings | SMALL)
    Search.__init__ = lambda self, experiment, **options: construct(self, experiment, **options | {"keep_warm": True})
    processes._surroundings = lambda plan, address: address  # Or each new working directory would get a new Ray.
    driver_process.ray_environment = lambda *_: {}  # This process has those variables, and so the same token.


@contextmanager
def on_the_warm_ray():
    """For a Tuner of the reader's own."""
    import ray

    [raylet] = [child for child in psutil.Process().children(recursive=True) if child.name() == "raylet"]
    address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    wrap = tunekit.wrap
    tunekit.wrap = lambda code, **settings: wrap(code, **settings | {"epochs": 2, "isolation": "spawn"})
    tunekit.Monitor = partial(tunekit.Monitor, mlflow=False)
    with ray.init(address=address):
        yield


def run_tunekit(command, *arguments):
    small = shlex.split(SMALL_OPTIONS.get(command, ""))
    if CARTPOLE in arguments:
        small = shlex.split("--set trials=2 --set steps=30 --set repeats=2 --set mlflow=false")
    # The last option counts. A page that extends a search gets one more trial.
    own = [re.sub(r"^trials=\d+", "trials=2", word) for word in arguments]
    words = [*small, *own] if command == "search" else [*own, *small]
    status = app([command, *words], standalone_mode=False)
    assert not status, f"tunekit {command} exited with {status}"


def run_shell(script):
    for line in script.splitlines():
        match shlex.split(line.removeprefix("exec "), comments=True):
            case _ if line.startswith(NOT_RUN):
                pass
            case ["tunekit", *words]:
                run_tunekit(*words)
            case ["cd", folder]:
                os.chdir(folder)
            case ["sbatch", file]:
                run_shell(Path(file).read_text())
            case words:
                assert not words, f"follow.py cannot run: {line}"


def run_python(code):
    names = {"__name__": "__main__", "tunekit": tunekit, "train": train, "space": {"lr": {"loguniform": [1e-4, 1e-1]}}}
    sys.path.insert(0, os.getcwd())
    if "tune." in code:
        from ray import tune

        names |= {"tune": tune, "space": {"lr": tune.loguniform(1e-4, 1e-1)}}
    with on_the_warm_ray() if "tune.Tuner(" in code else nullcontext():
        exec(compile(code, "example.py", "exec"), names)
    sys.path.pop(0)
    sys.modules.pop("train", None)  # The next page has its own.
    return names


def save_a_tiny_language_model():
    import tokenizers
    import transformers

    words = ["<end>", "the", "cat", "sat", "down"]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<end>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>", model_max_length=8)
    tokenizer.save_pretrained("base-model")
    sizes = {"vocab_size": len(words), "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("base-model")
    Path("texts.txt").write_text("the cat sat down\nthe cat sat\n" * 10)


def follow(page, blocks):
    if page == "decisions":
        shutil.copytree("../tutorial/spirals", ".", symlinks=True, dirs_exist_ok=True)
    if page == "noisy-training":
        shutil.copytree((Path(__file__).parents[2] / CARTPOLE).parent, Path(CARTPOLE).parent)
    if page == "lora":
        save_a_tiny_language_model()
    if page == "slurm":
        run_tunekit("init")
    for language, file_name, text in blocks:
        if file_name:
            Path(file_name).write_text(text)
        elif language == "python":
            names = run_python(text)
            if page == "lora":  # A new adapter's second matrix is zero, so this one has been trained.
                assert all(weight.any() for name, weight in names["model"].named_parameters() if "lora_B" in name)
                assert names["model"].peft_config["default"].r == names["best"].config["rank"]
        elif (page, text) != CHECKED_ELSEWHERE:
            run_shell(text)


def main():
    keep_searches_small_and_warm()
    root = Path.cwd()
    for page, blocks in json.load(sys.stdin).items():
        (root / page).mkdir()
        os.chdir(root / page)
        print(f"following {page}, with its output in {root / page}/output.txt", flush=True)
        with open("output.txt", "w") as output, redirect_stdout(output):
            follow(page, blocks)


if __name__ == "__main__":
    main()
