PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Tests run in two processes, so each keeps to one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

.PHONY: demo test test-slow test-compat lint

demo: .venv/installed
	$(BIN)/mechstat report mean-shift -o report.html

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-compat: .venv/installed-lens-3
	PYTHONPATH=$(CURDIR)/.venv/lens-3 $(PYTEST) -m "compat and not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) -c constraints.txt -e ".[dev]"
	touch $@

# The oldest supported TransformerLens goes in a folder of its own, which shadows the newest on the path.
.venv/installed-lens-3: .venv/installed-dev
	$(PIP) -c constraints.txt better-abc
	$(PIP) --no-deps --upgrade --target .venv/lens-3 transformer-lens==3.9.0
	touch $@
