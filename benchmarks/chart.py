"""The README's chart."""

import pathlib
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness import PATTERNS

TITLES = {"uniform": "Uniform ids", "zipf": "Zipf 1.05", "hot": "One id is half the batch"}


def draw(result: dict[str, Any], path: pathlib.Path) -> None:
    records = [x for x in result["records"] if x["rows"] == 2_000_000]
    figure = Figure((9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(PATTERNS), sharey=True)
    for axes, pattern in zip(panels, PATTERNS, strict=True):
        for width in sorted({x["width"] for x in records}):
            chosen = [x for x in records if (x["pattern"], x["width"]) == (pattern, width)]
            counts = [f"{x['ids']:,}" for x in chosen]
            axes.plot(counts, [x["speedup"] for x in chosen], marker="o", label=f"width {width}")
        axes.axhline(1, color="gray", linestyle="--", label="SparseAdam")
        axes.set(title=TITLES[pattern], xlabel="ids in the batch")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="times faster than SparseAdam", ylim=(0, None))
    panels[0].legend(frameon=False, fontsize="small")
    machine = result["machine"]
    figure.suptitle(f"step() on 2,000,000 rows ({machine['processor']}, {machine['cores']} cores)")
    figure.savefig(path, dpi=110)
