"""Inside TensorFlow Recommenders, and beside Addons."""

import pytest

from tests.conftest import run_python


@pytest.mark.stacks
def test_only_the_import_changes_and_addons_files_resume(tmp_path):
    for part in ("with_addons", "without_addons"):
        run_python("-m", "tests.stacks.addons_worker", part, tmp_path, TF_USE_LEGACY_KERAS=1)
