"""`python -m dualadam run`, `python -m dualadam trial` and `python -m dualadam check`."""

import sys

from dualadam.run import run


def main() -> int:
    match sys.argv[1:]:
        case ["run", first, *rest] if first not in ("-h", "--help"):
            run([first, *rest])
    # Importing the parser would add to the start-up of each script.
    from dualadam import commands

    return commands.main()


if __name__ == "__main__":
    sys.exit(main())
