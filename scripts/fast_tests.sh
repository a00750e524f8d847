#!/usr/bin/env bash
# For the edit loop, and for systems without make: every rule in both frameworks, and the watching
# of tables. It compiles little.
set -euo pipefail
cd "$(dirname "$0")/.."
"${PYTHON:-python}" -m pytest -q -n 2 \
    tests/torch_backend/test_{rules,reads,unwatched,row_gradients}.py \
    tests/tf_backend/test_rules.py::test_matches_the_textbook \
    -k "not (numba or graph or xla or export or torchscript or forked or any_mix)"
