"""Starts one proxy with its upstream and Redis, loads it, and measures."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import cpu_micros, peak_mebibytes, service
from stores import STORES

# The peers' files name these ports. Cases that run at once are `STRIDE` apart.
PROXY, UPSTREAM, ADMIN, STRIDE = 18080, 18081, 18082, 10
MOST_SECONDS_TO_FILL = 600
run_ids = itertools.count(1)


@dataclass(frozen=True)
class Case:
    load: str
    proxy: str = "idemproxy"
    variant: str = ""
    config: str = ""
    logs: bool = False
    store: str = "redis"
    body: str = "body.json"
    path: str = "/v1/payments"
    cores: str = "0"
    threads: int = 1
    connections: int = 64
    idle: int = 0
    records: int = 0

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.proxy, self.variant]))


@dataclass(frozen=True)
class Result:
    cpu: float
    store_cpu: float
    rate: float
    p99: float
    memory: float
    record_size: float


def upstream() -> contextlib.AbstractContextManager[int]:
    return service(nginx("upstream"), UPSTREAM)


@contextlib.contextmanager
def prepared(case: Case, binary: Path, slot: int = 0) -> Iterator[Callable[[int], Result]]:
    """Yields a function that measures the case for so many seconds."""
    shift = slot * STRIDE
    port = PROXY + shift
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(STORES[case.store](shift))
        proxy = stack.enter_context(service(command(case, binary, shift, store.url), port, case.cores))
        # Warms up, and completes the keys that "replay" repeats.
        records = wrk(case, port, 1)["n"]
        warm_size, warm_records = store.size(), records
        for _ in range(MOST_SECONDS_TO_FILL // 5):
            if records < case.records:
                records += wrk(case, port, 5)["n"]
        if records < case.records:
            sys.exit(f"{case.name}: only {records} records were stored in time")
        for _ in range(case.idle):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
            client.sendall(b"GET / HTTP/1.1\r\nHost: idle\r\n\r\n")
            client.recv(4096)

        def measure(seconds: int) -> Result:
            nonlocal records
            before = cpu_micros(proxy), cpu_micros(store.process)
            run = wrk(case, port, seconds)
            if run["errors"]:
                sys.exit(f"{case.name}, {case.load}: {run['errors']} errors")
            records += run["n"]
            return Result(
                cpu=(cpu_micros(proxy) - before[0]) / run["n"],
                store_cpu=(cpu_micros(store.process) - before[1]) / run["n"],
                rate=run["n"] / run["us"] * 1e6,
                p99=run["p99"] / 1e3,
                memory=peak_mebibytes(proxy),
                record_size=(store.size() - warm_size) / (records - warm_records)
                if case.load == "first"
                else 0,
            )

        yield measure


def command(case: Case, binary: Path, shift: int, store: str) -> list[str]:
    if case.proxy == "HAProxy":
        return ["haproxy", "-db", "-f", "haproxy.cfg"]
    if case.proxy != "idemproxy":
        return nginx("nginx-plain" if case.proxy == "nginx" else "nginx-lua")
    Path(f"{shift}.toml").write_text(
        f'server = {{ listen = "127.0.0.1:{PROXY + shift}", header_timeout = "1h", threads = {case.threads} }}\n'
        f'admin.listen = "127.0.0.1:{ADMIN + shift}"\n'
        f'upstream.url = "http://127.0.0.1:{UPSTREAM}"\nstore.url = "{store}"\n'
        f'log = {{ format = "json", calls = {json.dumps(case.logs)} }}\n'
        f'defaults.mode = "{"off" if case.load == "pass" else "enforce"}"\n{case.config}'
    )
    return [str(binary), "--config", f"{shift}.toml"]


def nginx(name: str) -> list[str]:
    return ["nginx", "-e", "stderr", "-p", f"{Path.cwd()}/", "-c", f"{name}.conf"]


def wrk(case: Case, port: int, seconds: int) -> dict[str, int]:
    keys = ["pool", case.body, "0"] if case.load == "replay" else ["fresh", case.body, str(next(run_ids))]
    options = ["-t1", f"-c{case.connections}", f"-d{seconds}s", "-s", "post.lua"]
    words = ["taskset", "-c", "1", "wrk", *options, f"http://127.0.0.1:{port}{case.path}", "--", *keys]
    run: dict[str, int] = json.loads(subprocess.check_output(words, text=True).splitlines()[-1])
    return run
