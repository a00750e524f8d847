#!/usr/bin/env bash
# For the edit loop, and for systems without make: every rule in both frameworks, and the tracking
# of tables. It compiles little.
set -euo pipefail
cd "$(dirname "$0")/.."
"${PYTHON:-python}" -m pytest -q -n 2 \
    tests/torch/test_rules.py tests/torch/core/test_{reads,sharing}.py \
    tests/torch/gradients/test_row_gradients.py \
    tests/tf/test_rules.py::test_matches_the_textbook \
    -k "not (numba or graph or xla or export or torchscript or forked or any_mix)"
