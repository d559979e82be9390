PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo tour test test-quick lint docs

demo: $(READY)
	$(BIN)/tunekit search experiments/digits/exp.yaml

tour: $(READY)
	$(BIN)/tunekit search experiments/faults/exp.yaml --fresh

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-quick: $(READY)
	$(BIN)/pytest -n 4 -m "not ray and not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,examples,lightning,rllib,transformers]"
	@# Where Python may not write bytecode, every process of a search would compile the package anew.
	$(BIN)/python -m compileall -q tunekit
	touch $@
