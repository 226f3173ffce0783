#!/usr/bin/env python3
"""Measures idemproxy beside nginx, HAProxy and an nginx + Lua + Redis plugin.

    benches/compare/run.py peers      CPU, latency and memory; --chart FILE draws the CPU
    benches/compare/run.py growth     cost per request as routes, connections and records grow
    benches/compare/run.py variants   stores, XML, a large answer, encryption and two threads
    benches/compare/run.py latency    the time added at 100 requests a second
    benches/compare/run.py training   the load that deploy/optimize records

Needs Linux, two cores, and Debian's wrk, redis-server, postgresql, haproxy, nginx,
libnginx-mod-http-lua, lua-nginx-redis, lua-nginx-string and lua-cjson. The proxy under test has core 0; the load, the
upstream and the store share core 1. Everything stays on loopback.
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

import bodies
import latency
from chart import draw
from rig import Case, Result, prepared, upstream

HERE = Path(__file__).resolve().parent
QUOTA = "defaults.quota.keys_per_day = 1_000_000_000\n"
ENCRYPTED = f'store.encryption_keys = ["{"A" * 43}="]\n'
ROUTES = "".join(f'[[route]]\nmatch = "POST /v1/r{n}/{{id}}"\n' for n in range(499))
ROUTES += '[[route]]\nmatch = "POST /v1/payments"\n'

PEERS = [
    Case("pass", "HAProxy"),
    Case("pass", "nginx"),
    Case("pass"),
    Case("first", "nginx + Lua"),
    Case("first"),
    Case("first", variant="call log", logs=True),
    Case("replay", "nginx + Lua"),
    Case("replay"),
    Case("replay", variant="call log", logs=True),
]
GROWTH = [
    Case("first"),
    Case("first", variant="500 routes", config=ROUTES),
    Case("first", variant="5,000 idle connections", idle=5000),
    Case("first", variant="1,000 busy connections", connections=1000),
    Case("first", variant="a million records", records=1_000_000),
    Case("first", variant="quota", config=QUOTA),
    Case("first", variant="quota, 500,000 used", config=QUOTA, records=500_000),
    Case("first", variant="embedded", store="embedded"),
    Case("first", variant="embedded, a million records", store="embedded", records=1_000_000),
]
VARIANTS = [
    Case("first"),
    Case("first", variant="PostgreSQL", store="postgres"),
    Case("first", variant="embedded", store="embedded"),
    Case("first", variant="XML", body="body.xml"),
    Case("first", variant="encrypted", config=ENCRYPTED),
    Case("first", variant="20 KB answer", path="/v1/orders"),
    Case("first", variant="20 KB answer, PostgreSQL", path="/v1/orders", store="postgres"),
    Case("replay"),
    Case("replay", variant="PostgreSQL", store="postgres"),
    Case("replay", variant="20 KB answer", path="/v1/orders"),
    Case("first", variant="one thread on both cores", cores="0,1"),
    Case("first", variant="two threads on both cores", cores="0,1", threads=2),
    Case("replay", variant="one thread on both cores", cores="0,1"),
    Case("replay", variant="two threads on both cores", cores="0,1", threads=2),
]
TRAINING = [
    *(case for case in PEERS if case.proxy == "idemproxy"),
    *(case for case in VARIANTS if case.variant and case.store != "postgres"),
]
# A figure of one case, over the same figure of another.
PEER_RATIOS = [
    ("pass-through CPU over nginx", "cpu", 2, 1),
    ("first write CPU over the plugin", "cpu", 4, 3),
    ("replay CPU over the plugin", "cpu", 7, 6),
    ("Redis CPU per first write over the plugin", "store_cpu", 4, 3),
    ("first write p99 over the plugin", "p99", 4, 3),
    ("replay p99 over the plugin", "p99", 7, 6),
    ("first write CPU with the call log", "cpu", 5, 4),
    ("replay CPU with the call log", "cpu", 8, 7),
]
GROWTH_RATIOS = [
    (f"CPU with {GROWTH[grown].variant}", "cpu", grown, usual)
    for grown, usual in [(1, 0), (2, 0), (3, 0), (4, 0), (6, 5), (8, 7)]
]
VARIANT_RATIOS = [
    ("first writes per second on PostgreSQL, over Redis", "rate", 1, 0),
    ("first writes per second on the embedded store, over Redis", "rate", 2, 0),
    ("CPU of XML over JSON", "cpu", 3, 0),
    ("first write CPU with two threads", "cpu", 11, 10),
    ("first writes per second with two threads", "rate", 11, 10),
    ("replay CPU with two threads", "cpu", 13, 12),
    ("replays per second with two threads", "rate", 13, 12),
]
SUITES = {
    "peers": (PEERS, PEER_RATIOS),
    "growth": (GROWTH, GROWTH_RATIOS),
    "variants": (VARIANTS, VARIANT_RATIOS),
    "training": (TRAINING, []),
}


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
    print("| Load | Proxy | CPU µs | Store µs | Requests/s | p99 ms | Peak MiB | Bytes/record |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    digits = {"cpu": 1, "store_cpu": 1, "rate": 0, "p99": 1, "memory": 1, "record_size": 0}
    for case, runs in zip(cases, results, strict=True):
        figures = (f"{median(runs, figure):,.{places}f}" for figure, places in digits.items())
        print("|", " | ".join([case.load, case.name, *figures]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=[*SUITES, "latency"])
    parser.add_argument(
        "--binary", type=lambda path: Path(path).resolve(), help="in place of a release build"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--chart", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()

    root = HERE.parents[1]
    binary = arguments.binary or root / "target/release/idemproxy"
    if not arguments.binary:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=root, check=True)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Under target/, because /tmp may be memory, where the embedded store's syncs would be free.
    with tempfile.TemporaryDirectory(dir=root / "target") as folder:
        shutil.copytree(HERE, folder, dirs_exist_ok=True)
        shutil.copy(HERE.parent / "body.json", folder)
        os.chdir(folder)
        os.mkdir("run")
        bodies.write_all()
        if arguments.suite == "latency":
            return latency.report(binary, arguments.rounds * arguments.seconds)
        cases, wanted = SUITES[arguments.suite]
        results = run(cases, binary, arguments.rounds, arguments.seconds)

    report(cases, results)
    for name, figure, ours, theirs in wanted:
        pairs = zip(results[ours], results[theirs], strict=True)
        ratios = [getattr(a, figure) / getattr(b, figure) for a, b in pairs]
        print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})  {name}")
    if arguments.chart:
        bars = [(case, median(runs, "cpu")) for case, runs in zip(cases, results, strict=True)]
        arguments.chart.write_text(draw([bar for bar in bars if not bar[0].variant]))


if __name__ == "__main__":
    main()
