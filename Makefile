VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3

.PHONY: demo quick test test-versions test-gpu

demo: $(VENV)/.for-demo
	$(BIN)/samestep demo

quick: $(VENV)/.for-tests
	$(BIN)/pytest -q --quick

test: $(VENV)/.for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests benchmarks examples
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 -m "not slow"

test-versions:
	python3 tests/versions.py

# It installs nothing, so that it runs with no network, in the environment that has the problem.
test-gpu:
	$(PYTHON) tests/gpu_report.py

$(VENV)/.for-demo: pyproject.toml requirements-dev.txt
	python3 -m venv $(VENV)
	$(BIN)/pip install -q --constraint requirements-dev.txt torch -e .
	touch $@

$(VENV)/.for-tests: $(VENV)/.for-demo
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
