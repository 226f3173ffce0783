#!/usr/bin/env python3
"""Measures whether a store's upkeep delays replays, or the noticing of a crash.

Needs what fleet.py does.
"""

import argparse
import contextlib
import http.client
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleet
from fleet import FIRST_PROXY, MOST_SECONDS_TO_WAIT, WRITERS, Watched

LEASE_SECONDS, HOLD_SECONDS = 10, 60
# Rows of records that were open once, and so are in both indexes.
DEAD_ROWS = """
    INSERT INTO idemproxy_entries (key, expires, due, value)
    SELECT 'idemproxy'::bytea || '\\x0072'::bytea || decode(md5(n::text), 'hex'), n, n, 'gone'
    FROM generate_series(1, {count}) n;
    DELETE FROM idemproxy_entries WHERE value = 'gone'"""


def send(index: int, path: str, key: str) -> http.client.HTTPConnection:
    link = http.client.HTTPConnection("127.0.0.1", FIRST_PROXY + 2 * index, timeout=60)
    link.request("POST", path, b"", {"Idempotency-Key": key, "X-Request-Id": key})
    return link


def crash(store: Watched, binary: Path, case: str) -> None:
    """Kills a second replica in the middle of a write, and replays until the first has logged that."""
    key, times, refused = str(uuid.uuid4()), [], 0
    with fleet.replica(binary, store.config, 1) as doomed:
        fleet.post(1, "/orders", 1)
        with contextlib.closing(send(1, "/slow", key)):
            if not fleet.Upstream.has_slow_write.acquire(timeout=60):
                sys.exit("the write did not get through")
            os.kill(doomed, signal.SIGKILL)
    killed, logged = time.monotonic(), ""
    with Path(f"{FIRST_PROXY}.log").open() as log:
        while key not in (logged := logged[-len(key) :] + log.read()):
            if (started := time.monotonic()) > killed + MOST_SECONDS_TO_WAIT:
                sys.exit("the crash was not noticed")
            with contextlib.closing(send(0, "/orders", "replayed")) as link:
                refused += link.getresponse().status != 201
            times.append(time.monotonic() - started)
            time.sleep(0.01)
    late = time.monotonic() - killed - LEASE_SECONDS
    print(f"| {case} | {late:.1f} s | {max(times) * 1000:.0f} ms | {refused} of {len(times)} |", flush=True)


@contextlib.contextmanager
def snapshot(url: str) -> Iterator[None]:
    """As pg_dump holds one."""
    pipe = subprocess.PIPE
    with subprocess.Popen(["psql", url, "-Atq"], stdin=pipe, stdout=pipe, text=True) as psql:
        assert psql.stdin and psql.stdout
        print("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1;", file=psql.stdin, flush=True)
        psql.stdout.readline()
        yield


def run(store: Watched, binary: Path, holds: int, dead_rows: int) -> None:
    with fleet.replica(binary, f"{store.config}defaults.hold_ttl = '{HOLD_SECONDS}s'", 0):
        fleet.post(0, "/orders", 1)
        crash(store, binary, "nothing")

        first_expiry = time.monotonic() + HOLD_SECONDS
        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(lambda _: fleet.post(0, "/held", holds // WRITERS), range(WRITERS)))
        # The lease lapses five seconds into the expiries.
        time.sleep(max(0, first_expiry + 5 - LEASE_SECONDS - time.monotonic()))
        crash(store, binary, f"{holds} holds expire")
        fleet.await_metric(1, "holds_expired", holds // WRITERS * WRITERS)

        if store.url.startswith("postgres"):
            with snapshot(store.url):
                subprocess.run(["psql", store.url, "-qc", DEAD_ROWS.format(count=dead_rows)], check=True)
                crash(store, binary, f"{dead_rows} dead rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=fleet.STORES)
    parser.add_argument("--binary", type=Path, default=Path("target/release/idemproxy"))
    parser.add_argument("--holds", type=int, default=20_000)
    parser.add_argument("--dead-rows", type=int, default=2_000_000)
    given = parser.parse_args()
    binary = given.binary.resolve()
    fleet.start_upstream()
    print("| Meanwhile | Noticed after the lease | Slowest replay | Refused |\n|---|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        fleet.STORES[given.store]() as store,
    ):
        run(store, binary, given.holds, given.dead_rows)


if __name__ == "__main__":
    main()
