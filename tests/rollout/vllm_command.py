"""Stands for the `vllm` program: `vllm_command.py UPSTREAM_PORT serve MODEL --port N ...`.

It passes each connection on to a `StandIn`, so it starts at once. Like vLLM, it has a child.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def forward(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


upstream, words = ("127.0.0.1", int(sys.argv[1])), sys.argv[2:]
if "--unknown" in words:
    sys.exit("WARNING ImportError: harmless\nValueError: no such option\nRuntimeError: see above")
engine = subprocess.Popen(["sleep", "600"])
address = words[words.index("--host") + 1], int(words[words.index("--port") + 1])
with socket.create_server(address) as server:
    report = {"words": words, "environment": dict(os.environ), "pids": [os.getpid(), engine.pid]}
    connection = http.client.HTTPConnection(*upstream)
    connection.request("POST", "/started", json.dumps(report))
    connection.getresponse()
    while True:
        pair = server.accept()[0], socket.create_connection(upstream)
        for ends in (pair, pair[::-1]):
            threading.Thread(target=forward, args=ends, daemon=True).start()
