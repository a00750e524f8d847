"""Telling the user that a table takes the stock step, without harming the program."""

import sys
import traceback
import warnings

from dualadam import switch

# Whether the program never asked for dualadam, as under `run`. Then no warning of ours may stop it.
is_uninvited = False
_reported: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    try:
        warnings.warn(message, category, stacklevel=2)
    except category:
        if not is_uninvited:
            raise
        print(message, file=sys.stderr)  # the program has turned warnings into errors


def report_failure(error: Exception) -> str:
    """Warn once of a failure of dualadam's own. The caller then leaves its work to the framework.

    Returns the cause for `report()`. Under `DUALADAM=always` it raises the error instead.
    """
    if switch.is_always():
        raise error
    last_line = traceback.format_exception_only(error)[0].splitlines()[0].rstrip(".")
    if last_line not in _reported:
        _reported.add(last_line)
        warn(
            f"dualadam has failed, and leaves tables to the stock step: {last_line}. The result is "
            "right, but no faster. For the traceback, set DUALADAM=always.",
            RuntimeWarning,
        )
    return f"dualadam has failed: {last_line}"
