"""Telling the user that a table takes the stock step, without harming the program."""

import sys
import warnings

from dualadam import switch

# Whether `install()` is in force. The program may not know of us then, so no warning may stop it.
is_installed = False
FAILED = "dualadam has failed"  # how the cause starts that `report_failure` returns
_reported: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    try:
        warnings.warn(message, category, stacklevel=2)
    except category:
        if not is_installed:
            raise
        print(message, file=sys.stderr)  # the program has turned warnings into errors


def report_failure(error: Exception, fallback: str = "leaves tables to the stock step") -> str:
    """Warn once of a failure of dualadam's own. The caller then leaves its work to the framework.

    Returns the cause for `report()`. Under `DUALADAM=always` it raises the error instead.
    """
    if switch.is_always():
        raise error
    summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")
    if summary not in _reported:
        _reported.add(summary)
        warn(
            f"{FAILED}, and {fallback}: {summary}. The result is right. For the "
            "traceback, set DUALADAM=always.",
            RuntimeWarning,
        )
    return f"{FAILED}: {summary}"
