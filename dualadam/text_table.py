"""The form that each optimizer's `report()` takes."""

from collections.abc import Sequence


class TextTable(str):
    """A table in plain text, which a prompt or a notebook shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def lay_out(lines: Sequence[Sequence[str]], sides: str) -> TextTable:
    """`sides` aligns each column, with "<" or ">"."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{side}{n}}}" for side, n in zip(sides, widths, strict=True))
    return TextTable("\n".join(template.format(*line).rstrip() for line in lines))
