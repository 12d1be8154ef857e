"""A key service on loopback for Pulumi's `hashivault` secrets provider.

The passphrase provider derives its key with a million rounds of PBKDF2 in every CLI process. With
this one, Pulumi encrypts secrets with the same cipher, under a random key that this service stores.
"""

import json
import secrets
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRETS_PROVIDER = "hashivault://lab"

_KEYS_BY_TOKEN: dict[str, str] = {}


class _TransitHandler(BaseHTTPRequestHandler):
    """The `encrypt` and `decrypt` calls of Vault's transit API."""

    def do_PUT(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "plaintext" in request:
            token = secrets.token_hex()
            _KEYS_BY_TOKEN[token] = request["plaintext"]
            data = {"ciphertext": token}
        else:
            data = {"plaintext": _KEYS_BY_TOKEN[request["ciphertext"]]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_: object) -> None:
        pass


@cache
def get_vault_environment() -> dict[str, str]:
    """The environment variables that select this process's service. The first call starts it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _TransitHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {
        "VAULT_SERVER_URL": f"http://127.0.0.1:{server.server_port}",
        "VAULT_SERVER_TOKEN": "lab",
    }
