"""Runs servers on chosen cores, and reads what they have used."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# PostgreSQL must take its child processes with it, and a build with counters must write them out.
STOP_SIGNALS = {"postgres": signal.SIGQUIT, "idemproxy": signal.SIGTERM}


@contextlib.contextmanager
def service(words: list[str], port: int, cores: str = "1", user: str | None = None) -> Iterator[int]:
    """Yields the process's id once it listens. Its log goes to a file, as a real one would."""
    log = Path(f"{port}.log")
    with log.open("wb") as output:
        process = subprocess.Popen(["taskset", "-c", cores, *words], stdout=output, stderr=output, user=user)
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
        process.send_signal(STOP_SIGNALS.get(Path(words[0]).name, signal.SIGKILL))
        process.wait()


def cpu_micros(process: int | None) -> float:
    """User and system time, of all its threads and its children."""
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = file.read_text().rsplit(")", 1)[1].split()
            if process in (int(file.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks * 1e6 / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
