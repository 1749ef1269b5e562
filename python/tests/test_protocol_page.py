"""The session that docs/protocol.md shows, and the Node client that is written from that page."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import smpdc

ROOT = Path(__file__).parents[2]
needs_node = pytest.mark.skipif(shutil.which("node") is None, reason="node is not installed")


@contextmanager
def connection(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
        with client.makefile("rwb", buffering=0) as lines:
            yield lines


@contextmanager
def losing_a_reply(daemon, meanwhile):
    """A socket on which the first commit reaches the daemon, but its reply is lost with the connection."""

    def relay():
        has_cut = False
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                with client, client.makefile("rb") as requests, connection(daemon.socket) as server:
                    for request in requests:
                        server.write(request)
                        reply = server.readline()
                        if not has_cut and json.loads(request)["method"] == "commit.propose":
                            has_cut = True
                            meanwhile()
                            break
                        client.sendall(reply)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := daemon.socket + "-lossy")
        listener.listen()
        threading.Thread(target=relay, daemon=True).start()
        yield path
        listener.shutdown(socket.SHUT_RDWR)


def node(path, *arguments):
    command = ["node", ROOT / "examples" / "client.mjs", *map(str, arguments)]
    variables = {**os.environ, "SMPDC_SOCKET": path}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60, check=False)
    return ended.returncode, (ended.stdout + ended.stderr).strip()


def test_the_session_goes_as_shown(daemon):
    exchanges = re.findall(r"^→ (.*)\n← (.*)$", (ROOT / "docs" / "protocol.md").read_text(), re.MULTILINE)
    assert len(exchanges) >= 4
    fence = "FENCE"
    with connection(daemon.socket) as lines:
        for request, shown in exchanges:
            lines.write(f"{request.replace('FENCE', fence)}\n".encode())
            reply = json.loads(lines.readline())
            fence = reply["result"].get("fence", fence)
            assert reply == json.loads(shown.replace("FENCE", fence))


@needs_node
def test_node_commits_once_and_keeps_all_64_bits(daemon):
    odd, op = 2**62 + 1, 'order "17", 1.5e3 é\n'
    assert node(daemon.socket, op, odd) == (0, f"committed at index 1; sold is {odd}")
    assert node(daemon.socket, op, odd) == (0, f"already_decided at index 1; sold is {odd}")
    assert node(daemon.socket, op, odd - 1) == (1, f"{op} is not committed: conflict_same_key")
    with smpdc.open("shop", socket=daemon.socket) as d:
        assert d.get("sold") == odd


@needs_node
def test_node_resends_a_commit_in_doubt_across_a_crash(daemon):
    with losing_a_reply(daemon, daemon.restart) as path:
        assert node(path, "order-17", 5) == (0, "already_decided at index 1; sold is 5")


@needs_node
def test_node_stays_in_doubt_if_its_resend_cannot_be_judged(daemon):
    with smpdc.open("shop", socket=daemon.socket) as d, losing_a_reply(daemon, d.destroy) as path:
        status, message = node(path, "order-17", 5)
    assert status == 1 and message.startswith("order-17 is in doubt")
