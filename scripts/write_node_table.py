"""Search the whole grid of betas, and rewrite the tables in dualadam/spec/node_table.py.

    python -m scripts.write_node_table

It takes about two minutes. Afterwards `git diff` must show nothing, unless the change is meant to
break old Keras checkpoints.
"""

import itertools
import math
import pathlib
from collections.abc import Iterator

from dualadam.spec import node_table
from dualadam.spec.node_table import ANY, NODE_COUNTS, NodeTable
from dualadam.spec.quadrature import Quadrature, grid_beta
from tests.support.quadrature_search import KINDS, LAST_INDEX, Cell, search

MARKER = "# scripts/write_node_table.py writes the rest of this file.\n"


def cells_with_a_window(kind: type[Quadrature]) -> list[Cell]:
    grid = itertools.product(range(LAST_INDEX + 1), repeat=2)
    return [cell for cell in grid if kind.window_for(*map(grid_beta, cell)) is not None]


def needed_nodes(kind: type[Quadrature], cells: list[Cell]) -> dict[Cell, int]:
    """The fewest accurate nodes, for the cells in which any number is accurate."""
    needed = {cell: found.nodes for cell, found in search(kind, cells, 4).items()}
    from_six = {cell: found.nodes for cell, found in search(kind, cells, 6).items()}
    # One table serves both values of `fewest_nodes` only if six nodes pass wherever four do.
    assert from_six == {cell: max(nodes, 6) for cell, nodes in needed.items()}
    return needed


def least_lead(cells: list[Cell], needed: dict[Cell, int], nodes: int) -> int:
    """The lead from which on `nodes` are enough in all of `cells`."""
    failing = [cell for cell in cells if needed.get(cell, math.inf) > nodes]
    return max((second - first + 1 for first, second in failing), default=ANY)


def tabulate(kind: type[Quadrature]) -> NodeTable:
    cells = cells_with_a_window(kind)
    needed = needed_nodes(kind, cells)
    rows: list[tuple[int, ...]] = []
    for first, group in itertools.groupby(cells, key=lambda cell: cell[0]):
        in_row = list(group)
        leads = tuple(least_lead(in_row, needed, nodes) for nodes in NODE_COUNTS)
        if not rows or rows[-1][1:] != leads:
            rows.append((first, *leads))
    regular = NodeTable(rows, {})
    exceptions = {cell: nodes for cell, nodes in needed.items() if regular.nodes(*cell) != nodes}
    return NodeTable(rows, exceptions)


def source_lines(name: str, table: NodeTable) -> Iterator[str]:
    yield f"{name} = NodeTable("
    yield "    rows=["
    for row in table.rows:
        entries = ", ".join("ANY" if entry == ANY else str(entry) for entry in row)
        yield f"        ({entries}),"
    yield "    ],"
    if table.exceptions:
        yield "    exceptions={"
        for cell, nodes in sorted(table.exceptions.items()):
            yield f"        {cell}: {nodes},"
        yield "    },"
    else:
        yield "    exceptions={},"
    yield ")"


def main() -> None:
    path = pathlib.Path(node_table.__file__)
    head, _ = path.read_text().split(MARKER)
    lines = []
    for name, kind in KINDS.items():
        lines += source_lines(name, tabulate(kind))
    path.write_text(head + MARKER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
