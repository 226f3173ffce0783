"""A WSGI application that appends each write's key to the file `runs`."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    with open("runs", "a") as runs:
        runs.write(environ["HTTP_IDEMPOTENCY_KEY"] + "\n")
    start_response("201 Created", [("Content-Type", "application/json"), ("Content-Length", "2")])
    return [b"{}"]
