PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all test-extras test-install lint bench

run: .venv/core
	$(BIN)/accy check examples
	$(BIN)/accy check

test: .venv/test
	$(BIN)/pytest -n auto

test-all: test test-extras

test-extras: .venv/test-all
	$(BIN)/pytest -n auto -m "extras and not slow"

test-install: .venv/test
	$(BIN)/pytest -n auto -m extras tests/test_install.py

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test .venv/test-all .venv/bench: .venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
