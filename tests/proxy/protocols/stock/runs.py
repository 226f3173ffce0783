"""The file `runs`, which has a line for each write that an application has run."""

from pathlib import Path

RUNS = Path("runs")


def count() -> int:
    return len(RUNS.read_text().splitlines()) if RUNS.exists() else 0


def run(name: str) -> int:
    """Returns the write's number. One named `crash` fails after it has acted."""
    with RUNS.open("a") as runs:
        runs.write(name + "\n")
    if name == "crash":
        raise RuntimeError(name)
    return count()
