import argparse
import json
from pathlib import Path

from benchmarks.proof import page
from benchmarks.proof.measure import measure
from benchmarks.proof.projects import PROJECTS

_RESULTS = Path(__file__).parents[1] / "results"


def main() -> None:
    about = "Measure public projects. Once all have results, write them to docs/proof.md."
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proof", description=about)
    parser.add_argument("names", nargs="*", help=f"the default is all: {', '.join(PROJECTS)}")
    parser.add_argument("--sources", type=Path, default=_RESULTS / "projects", help="their clones")
    parser.add_argument("--out", type=Path, default=_RESULTS / "proof", help="for their results")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROJECTS):
        parser.error(f"there is no project called {', '.join(sorted(unknown))}")
    options.out.mkdir(parents=True, exist_ok=True)
    files = {name: options.out / f"{name}.json" for name in PROJECTS}
    for name in options.names or PROJECTS:
        measured = measure(name, options.sources)
        files[name].write_text(json.dumps(measured, indent=1))
        print(*page.row_of_times(name, measured), sep=" | ", flush=True)
    if all(file.exists() for file in files.values()):
        page.write({name: json.loads(file.read_text()) for name, file in files.items()})


main()
