"""Telling the user that a table takes the stock step, without harming the program."""

import sys
import warnings

from dualadam import switch

# Whether the program never asked for dualadam, as under `run`. Then no warning of ours may stop it.
is_uninvited = False
FAILED = "dualadam has failed"  # how the cause starts that `report_failure` returns
_reported: set[str] = set()


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    try:
        warnings.warn(message, category, stacklevel=2)
    except category:
        if not is_uninvited:
            raise
        print(message, file=sys.stderr)  # the program has turned warnings into errors


def report_failure(error: Exception, fallback: str = "leaves tables to the stock step") -> str:
    """Warn once of a failure of dualadam's own. The caller then leaves its work to the framework.

    Returns the cause for `report()`. Under `DUALADAM=always` it raises the error instead.
    """
    if switch.is_always():
        raise error
    last_line = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")
    if last_line not in _reported:
        _reported.add(last_line)
        warn(
            f"{FAILED}, and {fallback}: {last_line}. The result is right. For the "
            "traceback, set DUALADAM=always.",
            RuntimeWarning,
        )
    return f"{FAILED}: {last_line}"
