PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo check test lint bench faults

demo: $(VENV)/.runtime
	$(BIN)/phonoprint demo

check: lint
	$(PYTEST) -m "not server and not slow"

test: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pyfuzzylite requires NumPy 1 but runs on 2.
bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps pyfuzzylite
	$(BIN)/python -m benchmarks

faults: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m faults.long_run

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/.runtime
