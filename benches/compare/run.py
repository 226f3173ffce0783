#!/usr/bin/env python3
"""Measures idemproxy beside nginx, HAProxy and an nginx + Lua + Redis plugin.

    benches/compare/run.py peers      CPU, latency and memory; --chart FILE draws the CPU
    benches/compare/run.py growth     cost per request as routes, connections and records grow

Needs Linux, two cores, and Debian's wrk, redis-server, haproxy, nginx, libnginx-mod-http-lua,
lua-nginx-redis, lua-nginx-string and lua-cjson. The proxy under test has core 0; the load, the
upstream and Redis share core 1. Everything stays on loopback.
"""

import argparse
import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from chart import draw
from rig import Case, Result, prepared, upstream

HERE = Path(__file__).resolve().parent
QUOTA = "defaults.quota.keys_per_day = 1_000_000_000\n"
ROUTES = "".join(f'[[route]]\nmatch = "POST /v1/r{n}/{{id}}"\n' for n in range(499))
ROUTES += '[[route]]\nmatch = "POST /v1/payments"\n'

PEERS = [
    Case("pass", "HAProxy"),
    Case("pass", "nginx"),
    Case("pass"),
    Case("first", "nginx + Lua"),
    Case("first"),
    Case("first", variant="call log", logs=True),
    Case("first", variant="embedded", embedded=True),
    Case("replay", "nginx + Lua"),
    Case("replay"),
    Case("replay", variant="call log", logs=True),
]
GROWTH = [
    Case("first"),
    Case("first", variant="500 routes", config=ROUTES),
    Case("first", variant="10,000 idle connections", idle=10_000),
    Case("first", variant="1,000 busy connections", connections=1000),
    Case("first", variant="a million records", records=1_000_000),
    Case("first", variant="quota", config=QUOTA),
    Case("first", variant="quota, 500,000 used", config=QUOTA, records=500_000),
    Case("first", variant="embedded", embedded=True),
    Case("first", variant="embedded, a million records", embedded=True, records=1_000_000),
]
# A figure of one case, over the same figure of another.
PEER_RATIOS = [
    ("pass-through CPU over nginx", "cpu", 2, 1),
    ("first write CPU over the plugin", "cpu", 4, 3),
    ("replay CPU over the plugin", "cpu", 8, 7),
    ("Redis CPU per first write over the plugin", "redis_cpu", 4, 3),
    ("first write p99 over the plugin", "p99", 4, 3),
    ("replay p99 over the plugin", "p99", 8, 7),
    ("first write CPU with the call log", "cpu", 5, 4),
    ("replay CPU with the call log", "cpu", 9, 8),
    ("embedded rate over Redis", "rate", 6, 4),
]
GROWTH_RATIOS = [
    (f"CPU with {GROWTH[grown].variant}", "cpu", grown, usual)
    for grown, usual in [(1, 0), (2, 0), (3, 0), (4, 0), (6, 5), (8, 7)]
]


def run(cases: Sequence[Case], binary: Path, rounds: int, seconds: int) -> list[list[Result]]:
    """Each case's results. Rounds alternate in direction, since a shared machine drifts."""

    def afresh(case: Case) -> Result:
        with prepared(case, binary) as measure:
            return measure(seconds)

    results: list[list[Result]] = [[] for _ in cases]
    with upstream(), contextlib.ExitStack() as stack:
        # Filling a store takes minutes, so those cases stay up from one round to the next.
        lasting = enumerate(cases if cases is GROWTH else [])
        kept = [stack.enter_context(prepared(case, binary, slot)) for slot, case in lasting]
        for number in range(rounds):
            for index in range(len(cases))[:: -1 if number % 2 else 1]:
                results[index].append(kept[index](seconds) if kept else afresh(cases[index]))
    return results


def median(results: Sequence[Result], figure: str) -> float:
    return float(statistics.median(getattr(result, figure) for result in results))


def report(cases: Sequence[Case], results: Sequence[Sequence[Result]]) -> None:
    print("| Load | Proxy | CPU µs | Redis µs | Requests/s | p99 ms | Peak MiB | Bytes/record |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    digits = {"cpu": 1, "redis_cpu": 1, "rate": 0, "p99": 1, "memory": 1, "record_size": 0}
    for case, runs in zip(cases, results, strict=True):
        figures = (f"{median(runs, figure):,.{places}f}" for figure, places in digits.items())
        print("|", " | ".join([case.load, case.name, *figures]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["peers", "growth"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--chart", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()

    root = HERE.parents[1]
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=root, check=True)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cases = PEERS if arguments.suite == "peers" else GROWTH
    # Under target/, because /tmp may be memory, where the embedded store's syncs would be free.
    with tempfile.TemporaryDirectory(dir=root / "target") as folder:
        shutil.copytree(HERE, folder, dirs_exist_ok=True)
        shutil.copy(HERE.parent / "body.json", folder)
        os.chdir(folder)
        os.mkdir("run")
        results = run(cases, root / "target/release/idemproxy", arguments.rounds, arguments.seconds)

    report(cases, results)
    for name, figure, ours, theirs in PEER_RATIOS if cases is PEERS else GROWTH_RATIOS:
        pairs = zip(results[ours], results[theirs], strict=True)
        ratios = [getattr(a, figure) / getattr(b, figure) for a, b in pairs]
        print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})  {name}")
    if arguments.chart:
        bars = [(case, median(runs, "cpu")) for case, runs in zip(cases, results, strict=True)]
        arguments.chart.write_text(draw([bar for bar in bars if not bar[0].variant]))


if __name__ == "__main__":
    main()
