PYTHON ?= python3
TRITON ?= triton==3.6.0
NEWEST_TORCH ?= 2.14.1
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n 2
MAIN := not (slow or interpreter or ptx or stacks or distributed)
CORE := tests/torch/harm tests/torch/core tests/torch/features tests/torch/gradients tests/torch/test_lazify.py
ON_THE_GPU := -m ptx tests/gpu -k "not (planted or benchmarks)"

.PHONY: demo test test-fast test-slow test-ptx test-triton test-other-triton test-stacks test-distributed
.PHONY: test-oldest-torch test-oldest-torch-core test-newest-torch test-oldest-tf test-install
.PHONY: format lint docs bench proof gpu-check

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
	$(PYTEST) -m "$(MAIN)"

test-fast: .venv/ready
	PYTHON=$(BIN)/python scripts/fast_tests.sh

test-slow: .venv/ready
	$(PYTEST) -m "slow and not (interpreter or ptx)"

test-ptx: .venv/ready
	EMULATE_GPU=1 $(PYTEST) -m ptx

test-triton: .venv/ready
	TRITON_INTERPRET=1 $(PYTEST) -m interpreter

# Whether the kernels compile on another release of Triton, and run right on the emulated GPU.
test-other-triton: .venv/ready
	rm -rf .venv/other-triton
	$(PIP) --no-deps --target .venv/other-triton "$(TRITON)"
	PYTHONPATH=.venv/other-triton $(PYTEST) -m compiled tests/kernels -k sm_90
	PYTHONPATH=.venv/other-triton EMULATE_GPU=1 $(PYTEST) $(ON_THE_GPU)

# The oldest torch that we take, with the Triton that it pins. Only conda-forge has a small build.
.venv-oldest-torch/ready: requirements/oldest-torch.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.11 pytorch-cpu=2.8 pip
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

test-oldest-torch: .venv-oldest-torch/ready
	$(<D)/bin/python -m pytest -q -n 2 -m "$(MAIN)" tests/torch tests/kernels \
		-k "not (sm_80 or spills)"
	EMULATE_GPU=1 $(<D)/bin/python -m pytest -q -n 2 $(ON_THE_GPU)

test-oldest-torch-core: .venv-oldest-torch/ready
	$(<D)/bin/python -m pytest -q -n 2 -m "$(MAIN)" $(CORE)

# The newest release of torch. PyPI's build is several gigabytes, so this is conda-forge's too.
.venv-newest-torch/ready: requirements/newest-torch.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.13 pytorch-cpu=$(NEWEST_TORCH) pip
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

test-newest-torch: .venv-newest-torch/ready
	$(<D)/bin/python -m pytest -q -n 2 -m "$(MAIN)" $(CORE)

.venv-oldest-tf/ready: requirements/oldest-tf.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

test-oldest-tf: .venv-oldest-tf/ready
	$(<D)/bin/python -m pytest -q -n 2 -m "$(MAIN)" tests/tf

.venv/ready-unpinned-stacks: requirements/unpinned-stacks.txt .venv/ready
	$(PIP) --no-deps -r $<
	touch $@

test-stacks: .venv/ready-stacks .venv/ready-unpinned-stacks
	$(PYTEST) -m stacks

test-distributed: .venv/ready
	$(BIN)/python -m pytest -q -m distributed tests/torch/distributed tests/tf/test_distributed.py \
		tests/trial

test-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

format: .venv/ready
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in site/. Any warning, such as a dead link, fails it.
docs: .venv/ready-docs
	$(BIN)/mkdocs build --strict

bench: .venv/ready-bench .venv/ready-stacks .venv/ready-unpinned-stacks
	$(BIN)/python -m benchmarks

# Measures the tables and the chart of docs/proof.md again, and writes them there.
proof: .venv/ready-stacks .venv/ready-unpinned-stacks .venv/ready-proof
	$(BIN)/python -m benchmarks.proof

# Installs nothing: it needs only torch, Triton, NumPy and pytest in the current Python.
gpu-check:
	$(PYTHON) scripts/gpu_check.py
