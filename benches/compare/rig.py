"""Starts one proxy with its upstream and Redis, loads it, and measures."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

# The peers' files name these ports. Cases that run at once are `STRIDE` apart.
PROXY, UPSTREAM, ADMIN, REDIS, STRIDE = 18080, 18081, 18082, 16379, 10
MOST_SECONDS_TO_FILL = 600
run_ids = itertools.count(1)


@dataclass(frozen=True)
class Case:
    load: str
    proxy: str = "idemproxy"
    variant: str = ""
    config: str = ""
    logs: bool = False
    embedded: bool = False
    connections: int = 64
    idle: int = 0
    records: int = 0

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.proxy, self.variant]))


@dataclass(frozen=True)
class Result:
    cpu: float
    redis_cpu: float
    rate: float
    p99: float
    memory: float
    record_size: float


def upstream() -> contextlib.AbstractContextManager[int]:
    return service(nginx("upstream"), UPSTREAM, core=1)


@contextlib.contextmanager
def prepared(case: Case, binary: Path, slot: int = 0) -> Iterator[Callable[[int], Result]]:
    """Yields a function that measures the case for so many seconds."""
    shift = slot * STRIDE
    port = PROXY + shift
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(REDIS + shift), "--save", ""]
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(service(redis, REDIS + shift, core=1))
        proxy = stack.enter_context(service(command(case, binary, shift), port, core=0))
        empty = stored_bytes(case, shift)
        # Warms up, and completes the keys that "replay" repeats.
        records = wrk(case, port, 1)["n"]
        for _ in range(MOST_SECONDS_TO_FILL // 5):
            if records < case.records:
                records += wrk(case, port, 5)["n"]
        if records < case.records:
            sys.exit(f"{case.name}: only {records} records were stored in time")
        for _ in range(case.idle):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET / HTTP/1.1\r\nHost: idle\r\n\r\n")
            client.recv(4096)

        def measure(seconds: int) -> Result:
            nonlocal records
            before = cpu_micros(proxy), cpu_micros(store)
            run = wrk(case, port, seconds)
            if run["errors"]:
                sys.exit(f"{case.name}, {case.load}: {run['errors']} errors")
            records += run["n"]
            status = Path(f"/proc/{proxy}/status").read_text()
            return Result(
                cpu=(cpu_micros(proxy) - before[0]) / run["n"],
                redis_cpu=(cpu_micros(store) - before[1]) / run["n"],
                rate=run["n"] / run["us"] * 1e6,
                p99=run["p99"] / 1e3,
                memory=int(status.split("VmHWM:")[1].split()[0]) / 1024,
                record_size=(stored_bytes(case, shift) - empty) / records if case.load == "first" else 0,
            )

        yield measure


def command(case: Case, binary: Path, shift: int) -> list[str]:
    if case.proxy == "HAProxy":
        return ["haproxy", "-db", "-f", "haproxy.cfg"]
    if case.proxy != "idemproxy":
        return nginx("nginx-plain" if case.proxy == "nginx" else "nginx-lua")
    for file in Path().glob(f"{shift}.db*"):
        file.unlink()
    store = f"{shift}.db" if case.embedded else f"redis://127.0.0.1:{REDIS + shift}"
    Path(f"{shift}.toml").write_text(
        f'server = {{ listen = "127.0.0.1:{PROXY + shift}", header_timeout = "1h" }}\n'
        f'admin.listen = "127.0.0.1:{ADMIN + shift}"\n'
        f'upstream.url = "http://127.0.0.1:{UPSTREAM}"\nstore.url = "{store}"\n'
        f'log = {{ format = "json", calls = {json.dumps(case.logs)} }}\n'
        f'defaults.mode = "{"off" if case.load == "pass" else "enforce"}"\n{case.config}'
    )
    return [str(binary), "--config", f"{shift}.toml"]


def nginx(name: str) -> list[str]:
    return ["nginx", "-e", "stderr", "-p", f"{Path.cwd()}/", "-c", f"{name}.conf"]


@contextlib.contextmanager
def service(words: list[str], port: int, core: int) -> Iterator[int]:
    """Yields the process's id once it listens. Its log goes to a file, as a real one would."""
    log = Path(f"{port}.log")
    with log.open("wb") as output:
        process = subprocess.Popen(["taskset", "-c", str(core), *words], stdout=output, stderr=output)
    try:
        for _ in range(500):
            time.sleep(0.02)
            if process.poll() is not None:
                sys.exit(f"{words[0]} did not start: {log.read_text()}")
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
        yield process.pid
    finally:
        process.kill()
        process.wait()


def wrk(case: Case, port: int, seconds: int) -> dict[str, int]:
    keys = ["pool", "body.json", "0"] if case.load == "replay" else ["fresh", "body.json", str(next(run_ids))]
    options = ["-t1", f"-c{case.connections}", f"-d{seconds}s", "-s", "post.lua"]
    words = ["taskset", "-c", "1", "wrk", *options, f"http://127.0.0.1:{port}", "--", *keys]
    run: dict[str, int] = json.loads(subprocess.check_output(words, text=True).splitlines()[-1])
    return run


def cpu_micros(process: int) -> float:
    """User and system time, of all its threads."""
    fields = Path(f"/proc/{process}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) * 1e6 / os.sysconf("SC_CLK_TCK")


def stored_bytes(case: Case, shift: int) -> int:
    if case.embedded:
        return Path(f"{shift}.db").stat().st_size
    info = subprocess.check_output(["redis-cli", "-p", str(REDIS + shift), "info", "memory"], text=True)
    return int(info.split("used_memory:")[1].split()[0])
