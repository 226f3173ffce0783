"""The time that one request takes at 100 requests a second, when nothing is batched."""

import socket
import statistics
import time
import uuid
from pathlib import Path

from rig import PROXY, UPSTREAM, Case, prepared, upstream

RATE = 100
CASES = [
    Case("pass", "nginx"),
    Case("pass"),
    Case("first"),
    Case("replay"),
    Case("first", variant="PostgreSQL", store="postgres"),
    Case("replay", variant="PostgreSQL", store="postgres"),
    Case("first", variant="embedded", store="embedded"),
]


def report(binary: Path, seconds: int) -> None:
    print("| Load | Proxy | Added median µs | p99 µs | Median µs without a proxy |")
    print("|---|---|--:|--:|--:|")
    with upstream():
        for case in CASES:
            with prepared(case, binary):
                direct, proxied = sample(case, seconds)
            added = statistics.median(proxied) - statistics.median(direct)
            p99 = statistics.quantiles(proxied, n=100)[98]
            print(
                f"| {case.load} | {case.name} | {added:.0f} | {p99:.0f} | {statistics.median(direct):.0f} |"
            )


def sample(case: Case, seconds: int) -> tuple[list[float], list[float]]:
    """Microseconds straight to the upstream and through the proxy, taken in turns."""
    body = Path("body.json").read_bytes()
    times: tuple[list[float], list[float]] = ([], [])
    with (
        socket.create_connection(("127.0.0.1", UPSTREAM)) as direct,
        socket.create_connection(("127.0.0.1", PROXY)) as proxied,
    ):
        for _ in range(RATE * seconds):
            head = (
                f"POST {case.path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
                f"Idempotency-Key: {'same' if case.load == 'replay' else uuid.uuid4()}\r\n"
                f"Content-Length: {len(body)}\r\n\r\n"
            )
            for connection, taken in zip([direct, proxied], times, strict=True):
                time.sleep(1 / RATE / 2)
                started = time.perf_counter()
                connection.sendall(head.encode() + body)
                answer = connection.recv(65536)
                taken.append((time.perf_counter() - started) * 1e6)
                if not (answer.startswith(b"HTTP/1.1 201") and answer.endswith(b"}")):
                    raise SystemExit(f"{case.name}: {answer!r}")
    return times
