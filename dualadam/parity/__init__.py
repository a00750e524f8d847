"""Compare optimizers on one gradient trace, and move a run between frameworks.

A framework is imported only when something here needs it.
"""

from dualadam.parity.addons import import_addons
from dualadam.parity.backends import BACKENDS, backend, keras_optimizer, replay, torch_optimizer
from dualadam.parity.records import Step
from dualadam.parity.report import Report, assert_parity, compare
from dualadam.parity.trace import Trace
from dualadam.parity.transfer import export_state, import_state

__all__ = [
    "BACKENDS",
    "Report",
    "Step",
    "Trace",
    "assert_parity",
    "backend",
    "compare",
    "export_state",
    "import_addons",
    "import_state",
    "keras_optimizer",
    "replay",
    "torch_optimizer",
]
