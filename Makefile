PYTHON ?= python3
BIN := .venv/bin
PACKAGES := schemas broker producers worker web evals cli examples

.PHONY: demo test lint format chaos bench constraints

demo: .venv/.installed
	$(BIN)/runlane demo

test: .venv/.dev-installed
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/.dev-installed .links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p runlane

format: .venv/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

chaos: .venv/.dev-installed
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

constraints: .venv/.dev-installed
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed

# The folders install under `runlane`; mypy and editors find them by that name through these links.
.links:
	mkdir -p .links/runlane
	for package in $(PACKAGES); do ln -s ../../$$package .links/runlane/$$package; done
