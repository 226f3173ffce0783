"""A stand-in for your API. Every POST makes a new order, so a repeat that ran has a new id."""

import json
import os
import signal
import socket
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Orders(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"id": str(uuid.uuid4())}).encode() + b"\n"
        self.send_response(201)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


# A container's first process ignores SIGTERM unless it has a handler.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
address = (os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", "3000")))
# An empty host means every address, of both families where there are two.
if not address[0] and socket.has_dualstack_ipv6():
    ThreadingHTTPServer.address_family = socket.AF_INET6
server = ThreadingHTTPServer(address, Orders)
print(f"listening on http://{address[0]}:{server.server_port}", flush=True)
server.serve_forever()
