#!/usr/bin/env python3
"""Measures what a fleet of replicas costs its store: idle, busy, and with many held writes.

Needs redis-server, redis-cli and PostgreSQL.
"""

import argparse
import contextlib
import http.client
import http.server
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import stores
from processes import cpu_micros, service

UPSTREAM, FIRST_PROXY, SHIFT = 18500, 18502, 100
WRITERS = 16
REREADS_PER_SECOND = 100
BODY = (Path(__file__).parent.parent / "body.json").read_bytes()
# Longer than an unused PostgreSQL connection is kept.
SETTLE_SECONDS, MOST_SECONDS_TO_WAIT = 12, 600


@dataclass(frozen=True)
class Watched:
    url: str
    processes: list[int]
    # For each shard, its commands or transactions so far.
    work: Callable[[], list[int]]
    connections: Callable[[], int]

    @property
    def config(self) -> str:
        return f"store.url = '{self.url}'\n" + "store.cluster = true\n" * (len(self.processes) > 1)


class Upstream(http.server.BaseHTTPRequestHandler):
    """A write to /held gets a 502, which leaves it in doubt. One to /slow gets no answer."""

    protocol_version = "HTTP/1.1"
    has_slow_write = threading.Semaphore(0)

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/slow":
            self.has_slow_write.release()
            return
        self.wfile.write(
            b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\n{}" % (502 if self.path == "/held" else 201)
        )


class UpstreamServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def start_upstream() -> None:
    upstream = UpstreamServer(("127.0.0.1", UPSTREAM), Upstream)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()


def redis_field(port: int, name: str) -> int:
    info = subprocess.check_output(["redis-cli", "-p", str(port), "info"], text=True)
    return int(info.split(f"\n{name}:")[1].split()[0])


@contextlib.contextmanager
def redis(shards: int) -> Iterator[Watched]:
    ports = [stores.REDIS + SHIFT + shard for shard in range(shards)]
    with contextlib.ExitStack() as stack:
        processes = []
        for port in ports:
            words = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
            words += ["--cluster-enabled", "yes", "--cluster-config-file", f"{port}.nodes"] * (shards > 1)
            processes.append(stack.enter_context(service(words, port)))
        if shards > 1:
            nodes = [f"127.0.0.1:{port}" for port in ports]
            subprocess.check_output(["redis-cli", "--cluster", "create", *nodes, "--cluster-yes"])
        yield Watched(
            f"redis://127.0.0.1:{ports[0]}",
            processes,
            lambda: [redis_field(port, "total_commands_processed") for port in ports],
            lambda: sum(redis_field(port, "connected_clients") - 1 for port in ports),
        )


@contextlib.contextmanager
def postgres() -> Iterator[Watched]:
    with stores.postgres(SHIFT, "max_connections=500") as store:

        def number(query: str) -> int:
            return int(subprocess.check_output(["psql", store.url, "-Atc", query]))

        yield Watched(
            store.url,
            [store.process or 0],
            lambda: [number("select sum(xact_commit + xact_rollback) from pg_stat_database")],
            lambda: number("select count(*) from pg_stat_activity where application_name = 'idemproxy'"),
        )


STORES: dict[str, Callable[[], contextlib.AbstractContextManager[Watched]]] = {
    "redis": lambda: redis(1),
    "cluster": lambda: redis(3),
    "postgres": postgres,
}


def replica(binary: Path, config: str, index: int) -> contextlib.AbstractContextManager[int]:
    port = FIRST_PROXY + 2 * index
    file = Path(f"{port}.toml")
    file.write_text(f"upstream.url = 'http://127.0.0.1:{UPSTREAM}'\nlog.calls = false\n{config}")
    addresses = ["--listen", f"127.0.0.1:{port}", "--admin", f"127.0.0.1:{port + 1}"]
    return service([str(binary), "--config", str(file), *addresses], port, cores="0,1")


def post(index: int, path: str, count: int, pause: float = 0) -> None:
    """Makes so many new writes through one replica, one every `pause` seconds at most."""
    started, done = time.monotonic(), 0
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", FIRST_PROXY + 2 * index, timeout=60)
    ) as link:
        while done < count:
            if time.monotonic() > started + MOST_SECONDS_TO_WAIT:
                sys.exit("the writes did not get through")
            time.sleep(max(0, started + done * pause - time.monotonic()))
            link.request(
                "POST", path, BODY, {"Idempotency-Key": str(uuid.uuid4()), "Content-Type": "application/json"}
            )
            with link.getresponse() as answer:
                answer.read()
                done += answer.status != 503


def metric(index: int, name: str) -> int:
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", FIRST_PROXY + 2 * index + 1, timeout=60)
    ) as link:
        link.request("GET", "/metrics")
        lines = link.getresponse().read().decode().splitlines()
    return sum(int(line.split()[-1]) for line in lines if line.startswith(f"idemproxy_{name}"))


def await_metric(replicas: int, name: str, count: int) -> None:
    end = time.monotonic() + MOST_SECONDS_TO_WAIT
    while any(metric(index, name) != count for index in range(replicas)):
        if time.monotonic() > end:
            sys.exit(f"{name} is not {count} on every replica")
        time.sleep(0.5)


def measure(store: Watched, case: str, during: Callable[[], object]) -> None:
    work, cpu, started = store.work(), sum(map(cpu_micros, store.processes)), time.monotonic()
    during()
    seconds = time.monotonic() - started
    share = (sum(map(cpu_micros, store.processes)) - cpu) / seconds / 1e4
    rates = " + ".join(
        f"{(after - before) / seconds:.1f}" for before, after in zip(work, store.work(), strict=True)
    )
    print(f"| {case} | {rates} | {store.connections()} | {share:.1f}% | {seconds:.0f} s |", flush=True)


def run(store: Watched, binary: Path, replicas: int, holds: int, rate: int, seconds: int) -> None:
    def at_rest(case: str, seconds: int = seconds) -> None:
        time.sleep(SETTLE_SECONDS)
        measure(store, case, lambda: time.sleep(seconds))

    def write(index: int) -> None:
        time.sleep(index / replicas / rate)
        post(index, "/orders", rate * seconds, 1 / rate)

    @contextlib.contextmanager
    def others() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index in range(1, replicas):
                stack.enter_context(replica(binary, store.config, index))
            yield

    with replica(binary, store.config, 0), ThreadPoolExecutor(replicas + WRITERS) as pool:
        at_rest("1 replica, idle")
        with others():
            at_rest(f"{replicas} replicas, idle")
            case = f"{replicas} replicas, {replicas * rate * seconds} writes"
            measure(store, case, lambda: list(pool.map(write, range(replicas))))
        list(pool.map(lambda part: post(0, "/held", len(range(part, holds, WRITERS))), range(WRITERS)))
        await_metric(1, "records_held", holds)
        # Held writes are read again in bursts, so a shorter time could catch all of them or none.
        lap = max(seconds, holds // REREADS_PER_SECOND)
        at_rest(f"1 replica, {holds} held", lap)
        with others():
            await_metric(replicas, "records_held", holds)
            at_rest(f"{replicas} replicas, {holds} held", lap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=STORES)
    parser.add_argument("--binary", type=Path, default=Path("target/release/idemproxy"))
    parser.add_argument("--replicas", type=int, default=50)
    parser.add_argument("--holds", type=int, default=20_000)
    parser.add_argument("--rate", type=int, default=1, help="a busy replica's writes a second")
    parser.add_argument("--seconds", type=int, default=15)
    given = parser.parse_args()
    binary = given.binary.resolve()
    start_upstream()
    print(
        "| Case | Commands or transactions/s, by shard | Connections | Of a core | Over |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), STORES[given.store]() as store:
        run(store, binary, given.replicas, given.holds, given.rate, given.seconds)


if __name__ == "__main__":
    main()
