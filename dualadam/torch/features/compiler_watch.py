"""Turning to `compiling` only once the program has imported torch's compiler.

That import takes a second. `torch.optim` makes it anyway, but a script with an optimizer of its own
may never need it.
"""

import sys

from dualadam import importing, notices
from dualadam.torch._private.internals import COMPILER
from dualadam.torch.core.table import Table, all_tracked


def start() -> None:
    """Call this before a table is tracked. It raises if the compiler is there and does not fit."""
    if COMPILER in sys.modules:
        _hook()
    else:
        importing.after_import(COMPILER, _hook_or_give_up)


def _hook() -> None:
    from dualadam.torch.features import compiling

    compiling.hook_compiler()


def _hook_or_give_up() -> None:
    """The program's import must not fail on our account."""
    try:
        _hook()
    except Exception as error:
        cause = notices.report_failure(error)
        for table in all_tracked():
            table.give_up(cause)


def why_it_would_be_given_back(table: Table) -> str | None:
    """See the function of that name in `compiling`."""
    if COMPILER not in sys.modules:
        return None
    from dualadam.torch.features import compiling

    return compiling.why_it_would_be_given_back(table)
