"""Pays, and never answers."""

from threading import Event

from runs import run


def application(_environ: object, _start_response: object) -> None:
    run("paid")
    Event().wait(60)
