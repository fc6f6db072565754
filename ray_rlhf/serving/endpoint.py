"""An OpenAI-compatible HTTP server in front of a backend, on a thread of its own."""

import asyncio
import ipaddress
import logging
import socket
import threading

import uvicorn

from ray_rlhf.core.errors import InputError
from ray_rlhf.serving.calls import Backend
from ray_rlhf.serving.relay import Mailbox
from ray_rlhf.serving.routes import build_app

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 600


class Endpoint:
    """Accepts connections from when it is made until `close`. Port 0 picks a free one."""

    def __init__(self, backend: Backend, host: str = "127.0.0.1", port: int = 0) -> None:
        listener = _listen(host, port)
        address, self.port = listener.getsockname()[:2]
        name = f"[{host}]" if ":" in host else host or address
        self.base_url = f"http://{name}:{self.port}/v1"
        self._loop = asyncio.new_event_loop()
        loopback_name = host if ipaddress.ip_address(address).is_loopback else None
        config = uvicorn.Config(
            build_app(backend, Mailbox(self._loop), loopback_name),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.CRITICAL,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._server = _Server(config)
        self._thread = threading.Thread(
            target=self._serve, args=(listener,), name="endpoint", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Drop every connection, and cancel its calls. The backend is not called afterwards."""
        self._server.should_exit = True
        self._thread.join()

    def _serve(self, listener: socket.socket) -> None:
        """Off the main thread, uvicorn installs no signal handlers."""
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own would wait for each reply to be sampled to its end."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
