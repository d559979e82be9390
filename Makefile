PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt
PROJECT := -e ".[dev,examples,jax,keras,lightning,rllib,tensorboard,transformers]"
NEED_HEAVY_LIBRARIES := docs ray_backend examples notebooks sampling $(addprefix training/test_,gradients.py guard.py managed.py)
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis jsonschema hydra-core pyte selenium torchdata
# These need torch 2.6, MLflow 3, Ray's tokens, SQLAlchemy 2.1's `%` in a path, or the speed of a later Ray or Optuna.
NEED_NEWER := fsdp or sharded_model or logged_models or model_loads or (hugging and hang) or test_store or prestarted
NEED_NEWER += or (divergence_alone and tpe) or keeps_to_loopback or ui_opens or synced_later
MEET_DEPENDENCIES := experiment store sampling views tracking training ray_backend forms/test_contract.py commands/test_search.py

.PHONY: demo setup tour test test-quick test-lowest soak lint docs

demo: $(READY)
	$(BIN)/tunekit search experiments/digits/exp.yaml

setup: $(READY)

tour: $(READY)
	$(BIN)/tunekit search experiments/faults/exp.yaml --fresh

test: lint
	@# Where Python writes no bytecode itself, each of the tests' processes would compile what has been edited.
	$(BIN)/python -m compileall -q tunekit
	$(BIN)/pytest -n 4 --dist loadgroup

test-quick: $(READY)
	$(BIN)/pytest -n 6 --dist worksteal -m "not ray and not slow" $(addprefix --ignore=tests/,$(NEED_HEAVY_LIBRARIES))

soak: $(READY)
	TUNEKIT_TRUTH_CASES=2000 TUNEKIT_HABIT_SEEDS=0:1000 $(BIN)/pytest -n 4 tests/truth
	TUNEKIT_CHAOS_ROUNDS=50 $(BIN)/pytest tests/commands/test_chaos.py
	TUNEKIT_TEST_SPAWN=1 $(BIN)/pytest -n 4 tests/forms/test_contract.py

# On Linux this downloads a CUDA build of torch, of several GB.
test-lowest: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct -e ".[lightning,tensorboard,transformers]"
	@# MLflow 2.22 fails with SQLAlchemy 2.1, but does not say so.
	$(BIN)/uv pip install --quiet --python .venv-lowest 'sqlalchemy<2.1' $(TEST_TOOLS)
	.venv-lowest/bin/pytest -n 3 --dist loadgroup -k "not ($(NEED_NEWER))" $(addprefix tests/,$(MEET_DEPENDENCIES))

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@# uv is far quicker, but knows none of pip's settings. So pip chooses torch's build, and takes over if uv fails.
	$(PIP_INSTALL) --no-deps uv torch
	$(BIN)/uv pip install --quiet --python .venv -c constraints.txt $(PROJECT) || $(PIP_INSTALL) $(PROJECT)
	@# Its status is ignored, as some libraries ship files that are not valid Python.
	$(BIN)/python -m compileall -qq -j0 -x '/(tests|transformers/models)/' .venv/lib tunekit || true
	touch $@
