"""Run the GPU tests and benchmarks, and write all that they say to one file.

It needs torch, Triton, NumPy and pytest, and installs nothing. Each part has a process of its own,
so that a fault on the GPU takes no other part with it. The most telling parts start first, and
those that overrun the time are stopped, so it ends in time however cold Triton's cache is.
"""

import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

ROOT = pathlib.Path(__file__).parent.parent
RESULTS = ROOT / "gpu-check.md"
FOLDERS = "tests/gpu", "tests/kernels", "tests/torch"
# These files run first, in this order. The others follow.
MOST_TELLING = "test_unedited.py", "test_training.py", "test_capture_under_catch_up.py"
TESTS_IN_A_PART = 40
SUITES = "gpu_anchor", "gpu_graph", "gpu_lazify", "gpu"
TEST_SECONDS, ALL_SECONDS = 330, 570
PYTEST = "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"
MACHINE = """
import torch, triton
gpu = torch.cuda.get_device_properties(0)
print(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton.__version__}")
"""


def run(arguments: tuple[str, ...], deadline: float) -> tuple[str, str]:
    """How Python fared with these arguments, and what it printed."""
    if (seconds := deadline - time.monotonic()) <= 0:
        return "NOT RUN, for lack of time", ""
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that its own children can be stopped with it
    )
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "STOPPED, for lack of time", process.communicate()[0]
    return "FAILED" if process.returncode else "ok", output


def parts_of(tests: list[str]) -> dict[str, list[str]]:
    """The tests by title, in parts that are small enough to keep all cores busy."""
    by_file: dict[str, list[str]] = {}
    for test in tests:
        by_file.setdefault(test.partition("::")[0], []).append(test)

    def rank(file: str) -> int:
        name = pathlib.Path(file).name
        return MOST_TELLING.index(name) if name in MOST_TELLING else len(MOST_TELLING)

    parts = {}
    for file in sorted(by_file, key=rank):
        # Each test of the first file compiles much, and shares little with the others.
        size = 1 if rank(file) == 0 else TESTS_IN_A_PART
        starts = range(0, len(by_file[file]), size)
        for number, first in enumerate(starts, 1):
            title = f"{file}, part {number} of {len(starts)}" if len(starts) > 1 else file
            parts[title] = by_file[file][first : first + size]
    return parts


def main() -> int:
    start, outcomes = time.monotonic(), []
    RESULTS.write_text("# dualadam on a GPU\n")

    def report(title: str, outcome: str, output: str) -> None:
        outcomes.append(outcome)
        print(f"{title}: {outcome}", flush=True)
        with RESULTS.open("a") as file:
            file.write(f"\n## {title}: {outcome}\n\n````\n{output.strip()}\n````\n")

    report("the GPU", *run(("-c", MACHINE), start + TEST_SECONDS))
    if outcomes != ["ok"]:
        print(f"This needs a CUDA device, torch and Triton. See {RESULTS}.")
        return 1
    outcome, listing = run((*PYTEST, "--collect-only", *FOLDERS), start + TEST_SECONDS)
    tests = [line for line in listing.splitlines() if "::" in line]
    report(
        "finding the tests", outcome, "\n".join(x for x in listing.splitlines() if "::" not in x)
    )

    def run_part(part: list[str]) -> tuple[str, str]:
        return run((*PYTEST, "--tb=short", *part), start + TEST_SECONDS)

    # Most of the tests' time goes to compiling, on the host.
    parts = parts_of(tests)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for title, result in zip(parts, pool.map(run_part, parts.values()), strict=True):
            report(title, *result)
    with tempfile.TemporaryDirectory() as folder:
        for suite in SUITES:
            report(suite, *run(("-m", "benchmarks", suite, "--out", folder), start + ALL_SECONDS))
    print(f"The results are in {RESULTS}.")
    return int(set(outcomes) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
