"""What the two test services share: they talk to nothing but the loopback ports that they are given."""

import os
import signal
import sys
import threading
from typing import Any
from wsgiref.simple_server import make_server

ALLOWED = {int(port) for port in os.environ["ALLOWED_PORTS"].split(",")}


def _check(event: str, arguments: tuple[Any, ...]) -> None:
    """Ends the process before a packet or a name lookup can go anywhere else."""
    if event in ("socket.connect", "socket.sendto"):
        host, port = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        host, port = arguments[:2]
    else:
        return
    if host != "127.0.0.1" or int(port) not in ALLOWED:
        print(f"{event} to {host}:{port} is not allowed", file=sys.stderr, flush=True)
        os._exit(70)


sys.addaudithook(_check)


def serve(app: Any) -> None:
    """Serves a WSGI application in the background."""
    server = make_server("127.0.0.1", int(os.environ["PORT"]), app)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def run_until_stopped() -> None:
    """Returns on SIGTERM, so that the SDK gets to flush as the interpreter exits."""
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    print("ready", flush=True)
    stopped.wait()
