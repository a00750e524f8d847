"""Writing the figures and the chart into docs/proof.md."""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import line
from benchmarks.proof.measure import Measured
from benchmarks.proof.projects import PROJECTS

PAGE = Path(__file__).parents[2] / "docs/proof.md"
Results = dict[str, Measured]  # by the project's name
_VERDICTS = {0: "agrees", 1: "**differs**"}  # by the exit status of `trial`


def _gains(measured: Measured, over: str) -> tuple[float, float]:
    """Of a step, and of the whole run."""
    lazy = measured["ways"]["lazy"]
    other = measured["ways"][over]
    whole = other["seconds"] / lazy["seconds"]
    if over == "stock" and measured["repeats"]:
        # The first round is left out, since a project is repeated only if it lost that one.
        whole = statistics.median(x["stock"] / x["lazy"] for x in measured["repeats"])
    return other["step_seconds"] / lazy["step_seconds"], whole


def row_of_times(name: str, measured: Measured) -> list[str]:
    stock = measured["ways"]["stock"]
    step, whole = (f"{x:.2f}" for x in _gains(measured, "stock"))
    fused_step = fused_whole = ""
    if "fused" in measured["ways"]:
        fused_step, fused_whole = (f"{x:.2f}" for x in _gains(measured, "fused"))
    share = stock["steps"] * stock["step_seconds"] / stock["seconds"]
    of_steps = f"{1e3 * stock['step_seconds']:,.1f}", step, fused_step
    of_run = f"{stock['seconds']:.1f}", f"{share:.0%}", f"**{whole}**", fused_whole
    return [PROJECTS[name].title, *of_steps, *of_run]


def _row_of_results(name: str, measured: Measured) -> list[str]:
    ways = measured["ways"]
    results = (f"{ways[x]['result']:.6g}" if x in ways else "" for x in ("stock", "fused", "lazy"))
    verdict = _VERDICTS.get(measured["trial_status"], "**no verdict**")
    return [PROJECTS[name].title, *results, verdict]


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _range_of(results: Results) -> str:
    wholes = [_gains(measured, "stock")[1] for measured in results.values()]
    machines = sorted({measured["machine"] for measured in results.values()})
    return (
        f"The whole runs are {min(wholes):.2f} to {max(wholes):.2f} times as fast, with a "
        f"median of {statistics.median(wholes):.2f}, on {' and on '.join(machines)}."
    )


def _times_of(results: Results) -> str:
    of_steps = "Stock step, ms", "Gain", "Over fused"
    of_run = "Stock run, s", "Of that, steps", "Gain", "Over fused"
    return _markdown(["Project", *of_steps, *of_run], [row_of_times(*x) for x in results.items()])


def _added_by(way: str, measured: Measured) -> str:
    added = sorted(x[way] - x["stock"] for x in measured["repeats"])
    return f"{statistics.median(added):+.2f} ({added[0]:+.2f} to {added[-1]:+.2f})"


def _repeats_of(results: Results) -> str:
    rows = [
        [PROJECTS[name].title, _added_by("lazy", measured), _added_by("control", measured)]
        for name, measured in results.items()
        if measured["repeats"]
    ]
    return _markdown(["Project", "Seconds added by dualadam", "By a second stock run"], rows)


def _sections(results: Results) -> dict[str, str]:
    large = {name: x for name, x in results.items() if PROJECTS[name].is_chosen_for_size}
    others = {name: x for name, x in results.items() if name not in large}
    return {
        "range": _range_of(others),
        "times": _times_of(others),
        "repeats": _repeats_of(others),
        "large tables": _times_of(large),
        "results": _markdown(
            ["Project", "Stock", "Fused", "dualadam", "Trial"],
            [_row_of_results(*x) for x in results.items()],
        ),
    }


def _draw(results: Results, path: Path) -> None:
    figure = Figure((8, 5.6), layout="constrained")
    axes = figure.subplots()
    gains = [_gains(measured, "stock") for measured in results.values()]
    for label, column, shift in (("the whole run", 1, -0.2), ("a training step", 0, 0.2)):
        places = [place + shift for place in range(len(gains))]
        bars = axes.barh(places, [gain[column] for gain in gains], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, size="x-small")
    axes.axvline(1, color="gray", linestyle="--", zorder=0)
    axes.set(xlabel="times as fast as the script alone", title="python -m dualadam run")
    axes.set_yticks(range(len(gains)), [PROJECTS[name].title for name in results])
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def write(results: Results) -> None:
    by_gain = dict(sorted(results.items(), key=lambda item: -_gains(item[1], "stock")[1]))
    text = PAGE.read_text()
    for name, content in _sections(by_gain).items():
        start = f"<!-- {name} -->"
        end = f"<!-- end of {name} -->"
        text = re.sub(f"(?s){start}.*{end}", f"{start}\n\n{content}\n\n{end}", text)
    PAGE.write_text(text)
    _draw(by_gain, PAGE.with_suffix(".png"))
