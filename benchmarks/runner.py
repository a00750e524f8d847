"""Runs the suites, prints Markdown tables, and writes those, JSON and a chart to a folder."""

import argparse
import importlib
import json
import multiprocessing
import os
import pathlib
import platform
import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import Record, Timing, line

SUITES = {
    "fbgemm": "torch_models",
    "layers": "torch_models",
    "models": "torch_models",
    "bag_memory": "torch_models",
    "sparse": "torch_sparse",
    "tables": "torch_sparse",
    "scaling": "torch_sparse",
    "options": "torch_sparse",
    "guard": "torch_sparse",
    "catch_up": "torch_sparse",
    "lazify": "torch_lazify",
    **dict.fromkeys(("paired", "paired_memory", "real_sizes"), "torch_paired"),
    **dict.fromkeys(("recorded", "recorded_zoo"), "torch_recorded"),
    "recorded_accuracy": "torch_accuracy",
    "prices": "torch_prices",
    **dict.fromkeys(("l2_decay", "penalties"), "torch_decay"),
    "compiled": "torch_lazify",
    "ranks": "libraries",
    "grouping": "torch_many",
    "many": "torch_many",
    "wrapper": "torch_many",
    **dict.fromkeys(("host", "self_test"), "torch_host"),
    "dense": "torch_other",
    "startup": "torch_other",
    **dict.fromkeys(("rules", "restrict", "state_dir"), "torch_rows"),
    **dict.fromkeys(("exchange", "shard_speed", "shard_memory", "shard_traffic"), "distributed"),
    **dict.fromkeys(("keras_paired", "keras_startup"), "keras_paired"),
    "keras_prices": "keras_prices",
    "fit": "keras_fit",
    "fit_options": "keras_fit",
    "fit_catch_up": "keras_fit",
    "fit_many": "keras_fit",
    "addons": "addons",
    "addons_dense": "addons",
    "gpu_host": "emulated",
    "gpu_programs": "emulated",
    **dict.fromkeys(("gpu", "gpu_anchor", "gpu_graph", "gpu_lazify"), "gpu"),
    "gpu_paired": "gpu_paired",
}


def run(suite: str) -> tuple[list[Record], str]:
    function = getattr(importlib.import_module(f"benchmarks.{SUITES[suite]}"), suite)
    records, lines = [], []

    def say(text: str) -> None:
        lines.append(text)
        print(text, flush=True)

    say(f"\n## {suite}\n\n{' '.join(function.__doc__.split())}\n")
    for record in function():
        if not records:
            say(line(record) + "\n" + "|---" * len(record) + "|")
        say(line(record.values()))
        records.append({k: x._asdict() if isinstance(x, Timing) else x for k, x in record.items()})
    if speedups := [record["speedup"] for record in records if "speedup" in record]:
        mean = statistics.geometric_mean(speedups)
        say(f"\nSpeedup from {min(speedups):.3g} to {max(speedups):.3g}; geometric mean {mean:.3g}")
    return records, "\n".join(lines) + "\n"


def processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    names = [x for x in info.read_text().splitlines() if "model name" in x] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.machine()


def main() -> None:
    from dualadam.parity.check import versions

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all that need no GPU)"
    )
    parser.add_argument("--out", type=pathlib.Path, default="benchmarks/results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler announces every start
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = {"processor": processor(), "cores": os.cpu_count(), **versions()}
    print(", ".join(f"{name} {value}" for name, value in machine.items() if value))
    without_a_gpu = [name for name, file in SUITES.items() if not file.startswith("gpu")]
    for suite in arguments.suites or without_a_gpu:
        # A process each, so that no suite inherits another's threads or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            records, table = pool.submit(run, suite).result()
        result = {"machine": machine, "records": records}
        (arguments.out / f"{suite}.json").write_text(json.dumps(result, indent=1))
        (arguments.out / f"{suite}.md").write_text(table)
        if suite == "fbgemm":
            from benchmarks.chart import draw

            draw(result, arguments.out / "speedup.png")
