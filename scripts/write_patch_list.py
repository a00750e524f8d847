"""Write the list of patches in docs/review.md, from the files that declare them."""

import pathlib
import re
from collections.abc import Iterator, Mapping
from types import ModuleType

from dualadam.patches import for_keras, for_torch
from dualadam.patching import Addition, Patch

PAGE = pathlib.Path(__file__).parent.parent / "docs/review.md"
START = "<!-- patches -->"
END = "<!-- end of patches -->"


def patches_in(value: object) -> Iterator[Patch]:
    if isinstance(value, Patch):
        yield value
    elif isinstance(value, tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from patches_in(each)


def _short_name(patch: Patch) -> str:
    """Within its module. Both versions of Keras then share a name."""
    name = patch.target.partition(":")[2].removeprefix("optimizers.")
    return f"`{name}` (new attributes)" if isinstance(patch, Addition) else f"`{name}`"


def table_of(module: ModuleType) -> str:
    by_reason: dict[str, dict[str, None]] = {}
    for patch in patches_in(tuple(vars(module).values())):
        by_reason.setdefault(patch.reason, {})[_short_name(patch)] = None
    rows = (f"| {', '.join(names)} | {reason} |" for reason, names in by_reason.items())
    return "\n".join(["| What | Why |", "|---|---|", *rows])


def section() -> str:
    parts = "### PyTorch", table_of(for_torch), "### TensorFlow and Keras", table_of(for_keras)
    return "\n\n".join([START, *parts, END])


if __name__ == "__main__":
    PAGE.write_text(re.sub(f"(?s){START}.*{END}", lambda _: section(), PAGE.read_text()))
