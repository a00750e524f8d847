"""Runs every recorder for one release: python -m tests.data.saved.record_release FOLDER

The `dualadam` that it imports must be the release's. As with `record`, never run this over the
files of one.
"""

import contextlib
import os
import pathlib
import runpy
import sys
from unittest import mock

import dualadam
from tests.data.saved import record

RECORDERS = "objects", "changed", "lazified", "keras_lazified", "named_classes", "without_momentum"

if __name__ == "__main__":
    print("Recording", dualadam.__file__)
    folder = pathlib.Path(sys.argv[1])
    # The recorders' tables are tiny, and `lazify` would leave them to the stock step.
    os.environ["DUALADAM"] = "always"
    with contextlib.suppress(AttributeError):  # Up to release 0.3, that variable did not do.
        mock.patch("dualadam.tf.core.tables.FEWEST_ELEMENTS", 0).start()
    record.record(folder)
    for name in RECORDERS:
        sys.argv[1] = str(folder / name)
        runpy.run_module(f"tests.data.saved.record_{name}", run_name="__main__")
