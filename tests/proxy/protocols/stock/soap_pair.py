"""A spyne service, and as a script its zeep client."""

# spyne has no types, and zeep has few.
# mypy: disable-error-code="import-untyped, no-untyped-call, misc, untyped-decorator"

import sys

from runs import run
from spyne import Application, Integer, ServiceBase, Unicode, rpc
from spyne.protocol.soap import Soap11
from spyne.server.wsgi import WsgiApplication


class Shipping(ServiceBase):
    @rpc(Unicode(max_len=5), _returns=Integer)
    def ship(self, ref: str) -> int:
        return run(ref)


application = WsgiApplication(
    Application([Shipping], "urn:shipping", in_protocol=Soap11(validator="lxml"), out_protocol=Soap11())
)


def main(url: str) -> None:
    from zeep import Client
    from zeep.exceptions import Fault
    from zeep.wsa import WsAddressingPlugin
    from zeep.wsse.username import UsernameToken

    def ship(key: str, ref: str, user: str = "ann") -> str:
        client = Client(url + "?wsdl", wsse=UsernameToken(user, "secret"), plugins=[WsAddressingPlugin()])
        client.transport.session.headers["Idempotency-Key"] = key
        try:
            return str(client.service.ship(ref))
        except Fault as fault:
            return f"{fault.code} {fault.message}"

    assert "Client.SchemaValidationError" in ship("k", "too long")
    assert [ship("k", "a"), ship("k", "a"), ship("k", "a", "bob")] == ["1", "1", "2"]
    assert "Client key_reused" in ship("k", "b")
    assert "Server Internal Error" in ship("c", "crash")
    assert "Server outcome_unknown" in ship("c", "crash")


if __name__ == "__main__":
    main(sys.argv[1])
