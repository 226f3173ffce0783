"""jsonrpclib's dispatcher, and as a script its client."""

# jsonrpclib has no types.
# mypy: disable-error-code="import-untyped"

import sys
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from jsonrpclib import ProtocolError, ServerProxy
from jsonrpclib.history import History
from jsonrpclib.jsonrpc import loads
from jsonrpclib.SimpleJSONRPCServer import SimpleJSONRPCDispatcher
from runs import run

dispatcher = SimpleJSONRPCDispatcher()
dispatcher.register_function(run, "pay")


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    answer = dispatcher._marshaled_dispatch(environ["wsgi.input"].read().decode())
    start_response("200 OK", [("Content-Type", "application/json-rpc")])
    return [answer.encode()]


def main(url: str) -> None:
    def pay(key: str, *params: str) -> str:
        history = History()
        try:
            return str(ServerProxy(url, headers={"Idempotency-Key": key}, history=history).pay(*params))
        except ProtocolError as error:
            return str(error)
        finally:
            assert loads(history.request)["id"] == loads(history.response)["id"]

    assert "-32602" in pay("k")
    assert [pay("k", "a"), pay("k", "a"), pay("other", "b")] == ["1", "1", "2"]
    assert "key_reused" in pay("k", "b")


if __name__ == "__main__":
    main(sys.argv[1])
