PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Tests run in two processes, so each keeps to one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2
# Tests start many processes, and without its bytecode each compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE
LOWEST_TESTS := tests/release tests/results tests/checkpoints tests/test_cli.py tests/training/test_resuming.py

.PHONY: demo test test-slow test-compat test-devices test-lowest lint

demo: .venv/installed
	$(BIN)/mechstat report mean-shift -o report.html

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-compat: .venv/installed-lens-3
	PYTHONPATH=$(CURDIR)/.venv/lens-3 $(PYTEST) -m "compat and not slow"

# The GPU's tests on a pretend device, which needs a process of its own.
test-devices: .venv/installed-dev
	MECHSTAT_PRETEND_DEVICE=cuda $(PYTEST) tests/test_gpu.py
	MECHSTAT_PRETEND_DEVICE=apple $(PYTEST) tests/test_gpu.py

# A user's main job, on the lowest version of every dependency that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/mechstat report mean-shift -n 256 -o .venv-lowest/report.html
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -n 2 -m "not slow" $(LOWEST_TESTS)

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

.venv-lowest/installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lowest.py > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet --disable-pip-version-check --no-compile -r .venv-lowest/pins.txt -e . pytest pytest-xdist
	touch $@
