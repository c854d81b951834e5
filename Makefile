PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all test-engines test-extras test-install test-lowest lint bench

run: .venv/core
	$(BIN)/accy check examples
	$(BIN)/accy check

test: .venv/test
	$(BIN)/pytest -n auto

test-all: test test-engines test-extras

test-engines: .venv/test
	ACCY_EMULATOR_ENGINE=both $(BIN)/pytest -n auto tests/accy/sanitizer \
		tests/fakegpu/emulator tests/fakegpu/compilers tests/test_suites.py

# The longest of these come last, so an idle worker must take some from the other.
test-extras: .venv/test-all
	$(BIN)/pytest -n auto --dist worksteal -m "extras and not slow"

test-install: .venv/test
	$(BIN)/pytest -n auto -m extras tests/test_install.py

# A sample of the tests that reaches each dependency, at the lowest version that pyproject.toml
# allows. PyTorch, Numba and Playwright are left out.
LOWEST := .venv/lowest
LOWEST_TESTS := tests/accy/ir/test_formats.py tests/accy/kernel/test_values.py \
	tests/accy/backends/cpu/test_machine_code.py tests/accy/backends/ptx/test_emitter.py \
	tests/accy/interop/test_text.py tests/accy/tile/test_nvidia.py \
	tests/fakegpu/compilers/test_cuda.py tests/fakegpu/compilers/test_triton.py \
	tests/fakegpu/driver/test_emulate.py tests/properties/test_values.py \
	tests/oracle/truth/test_scalar.py tests/oracle/plugin/test_plugin.py tests/oracle/cli/test_usage.py \
	tests/oracle/cli/test_commands.py tests/oracle/cli/test_ray.py \
	tests/reports/test_terminal.py tests/reports/test_files.py

test-lowest: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[test,jax,tile,triton,ray]'
	$(LOWEST)/bin/pytest -m "not slow" $(LOWEST_TESTS)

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
