#!/usr/bin/env bash
# Installs the working tree as users do, with one framework at a time, outside the checkout.
# Then trains a stock script under `run`, tries it under `trial`, and runs `check`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git init --quiet source
git -C source --work-tree="$root" add --all
git -C source -c user.name=check -c user.email=check@localhost commit --quiet --message=snapshot
git -C source reset --quiet --hard
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist ./source

for extra in torch tf; do
    "${PYTHON:-python3}" -m venv "$extra-env"
    python=$work/$extra-env/bin/python
    if [ "$extra" = torch ]; then
        "$python" -m pip install --quiet torch==2.13.0
        absent=tensorflow
        cp source/examples/topics.py stock.py
    else
        absent=torch
        awk '/^```/ {inside = 0} /^# train_keras.py/ {inside = 1} inside' source/docs/keras.md >stock.py
    fi
    for origin in "$(echo dist/*.whl)[$extra]" "dualadam[$extra] @ git+file://localhost$work/source"; do
        "$python" -m pip install --quiet "$origin"
        "$python" -c "import importlib.util as u; assert not any(map(u.find_spec, ['$absent', 'kernels']))"
        "$python" -m dualadam run stock.py 2>summary.txt || { cat summary.txt && false; }
        grep "1 of 1 tables of Adam were lazy" summary.txt
        "$python" -m dualadam trial --steps 12 stock.py | grep "No weight differs"
        "$python" -m dualadam check
        "$python" -m pip uninstall --quiet --yes dualadam
    done
done
