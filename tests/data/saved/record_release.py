"""Runs every recorder for one release: python -m tests.data.saved.record_release FOLDER

The `dualadam` that it imports must be the release's. As with `record`, never run this over the
files of one.
"""

import pathlib
import runpy
import sys
from unittest import mock

import dualadam
from tests.data.saved import record

RECORDERS = "objects", "changed", "lazified", "keras_lazified", "named_classes", "without_momentum"
# `lazify` leaves tables below these limits to the stock step, and the recorders' tables are tiny.
SIZE_LIMITS = (
    "dualadam.torch.core.costs.MICROSECONDS_PER_OPTIMIZER",
    "dualadam.torch.core.costs.MICROSECONDS_PER_TABLE",
    "dualadam.tf.core.tables.FEWEST_ELEMENTS",
)

if __name__ == "__main__":
    print("Recording", dualadam.__file__)
    folder = pathlib.Path(sys.argv[1])
    for limit in SIZE_LIMITS:
        mock.patch(limit, 0).start()
    record.record(folder)
    for name in RECORDERS:
        sys.argv[1] = str(folder / name)
        runpy.run_module(f"tests.data.saved.record_{name}", run_name="__main__")
