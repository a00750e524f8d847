"""The environment variable `DUALADAM`, which overrides `run`, `install` and `lazify`."""

import os

_VALUES = "", "off", "always"


def setting() -> str:
    """One of "off" and "always", or an empty string if dualadam is to decide by itself."""
    given = os.environ.get("DUALADAM", "")
    value = given.strip().lower()
    if value not in _VALUES:
        raise ValueError(
            f"The environment variable DUALADAM is {given!r}. Set it to `off` for stock steps "
            "alone, or to `always` to make every table lazy, or unset it."
        )
    return value


def is_off() -> bool:
    """Whether every stock optimizer is to be left as it is."""
    return setting() == "off"


def is_always() -> bool:
    """For tests: whether size and cost count for nothing, and a failure of ours raises."""
    return setting() == "always"
