PYTHON ?= python3
TRITON ?= triton
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-triton test-stacks test-distributed test-install lint bench gpu-check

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
	TRITON_INTERPRET=1 $(PYTEST) -m interpreter
	$(PYTEST) -m "not interpreter and not stacks and not distributed"

# The Triton tests on another release: make test-triton TRITON=triton==3.6.0
test-triton: .venv/ready
	rm -rf .venv/other-triton
	$(PIP) --no-deps --target .venv/other-triton "$(TRITON)"
	PYTHONPATH=.venv/other-triton TRITON_INTERPRET=1 $(PYTEST) -m interpreter
	PYTHONPATH=.venv/other-triton $(PYTEST) -m compiled tests/kernels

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
