PYTHON ?= python3
TRITON ?= triton==3.6.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-fast test-slow test-triton test-other-triton test-stacks test-distributed
.PHONY: test-install format lint bench gpu-check

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) -e ".[dev]"
	touch $@

.venv/ready-%: requirements/%.txt .venv/ready
	$(PIP) -r $<
	touch $@

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(PYTEST) -m "not (slow or interpreter or stacks or distributed)"

# For the edit loop: every rule in both frameworks, and the watching of tables. It compiles little.
test-fast: .venv/ready
	$(PYTEST) $(addprefix tests/torch_backend/test_,rules.py reads.py row_gradients.py) \
		tests/tf_backend/test_rules.py::test_matches_the_textbook \
		-k "not (numba or graph or xla or export or torchscript or forked or any_mix)"

test-slow: .venv/ready
	$(PYTEST) -m "slow and not interpreter"

test-triton: .venv/ready
	TRITON_INTERPRET=1 $(PYTEST) -m interpreter

# Whether the kernels compile on another release of Triton, and give the same bits in its interpreter.
test-other-triton: .venv/ready
	rm -rf .venv/other-triton
	$(PIP) --no-deps --target .venv/other-triton "$(TRITON)"
	PYTHONPATH=.venv/other-triton $(PYTEST) -m compiled tests/kernels
	PYTHONPATH=.venv/other-triton TRITON_INTERPRET=1 $(PYTEST) -m interpreter tests/kernels \
		-k "not alone and (not recorded or float or adamw)"

test-stacks: .venv/ready-stacks
	$(PYTEST) -m stacks

test-distributed: .venv/ready
	$(BIN)/python -m pytest -q -m distributed tests/distributed

test-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

format: .venv/ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready-bench
	$(BIN)/python -m benchmarks

# Installs nothing: it needs only torch, Triton, NumPy and pytest in the current Python.
gpu-check:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device.')"
	$(PYTHON) -m pytest -q -m gpu tests/kernels tests/torch_backend
	$(PYTHON) -m benchmarks gpu
