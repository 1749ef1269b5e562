"""Measures what a long life costs: memory a decision, restart time, idle CPU, and space under endless load.

Usage: footprint.py SMPDC [DIRECTORY]
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

DECISIONS = 10_000_000
EPOCH_COMMITS = 100_000
EPOCHS = 30
WINDOW = 1_000
IDLE_SECONDS = 10
MEBIBYTE = 1 << 20


class Daemon:
    def __init__(self, program: str, home: Path) -> None:
        """Returns once the daemon has recovered."""
        self.data, path = home / "data", str(home / "socket")
        command = [program, "serve", "--data", str(self.data), "--socket", path]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while True:
            self.socket = socket.socket(socket.AF_UNIX)
            try:
                self.socket.connect(path)
                self.replies = self.socket.makefile("rb")
                self.call("domain.create")
                break
            except (OSError, json.JSONDecodeError):
                if self.process.poll() is not None:
                    sys.exit("the daemon did not start")
                time.sleep(0.005)
        self.fence: str = self.call("owner.acquire")["fence"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, method: str, **params: Any) -> Any:
        self.socket.sendall(request(method, **params))
        return json.loads(self.replies.readline())["result"]

    def commit(self, epoch: int, count: int, value: str) -> None:
        """Each commit writes one of a thousand keys. Two windows are in flight, so the daemon never waits."""
        writes = [{"key": "%d", "value": value}]
        line = request("commit.propose", fence=self.fence, op="%d", namespace="n", epoch=epoch, writes=writes)
        for start in range(0, count + WINDOW, WINDOW):
            if start < count:
                self.socket.sendall(b"".join([line % (op, op % 1000) for op in range(start, start + WINDOW)]))
            if start > 0 and not all(b'"committed"' in self.replies.readline() for _ in range(WINDOW)):
                sys.exit("a commit was refused")

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGE_SIZE"
        )

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def disk_bytes(self) -> int:
        self.socket.sendall(b'{"jsonrpc":"2.0","id":1,"method":"domain.list"}\n')
        return int(json.loads(self.replies.readline())["result"]["domains"][0]["usage"]["disk_bytes"])


def request(method: str, **params: Any) -> bytes:
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"domain": "d", **params}}
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def unretired(program: str, home: Path) -> None:
    with Daemon(program, home) as daemon:
        daemon.commit(0, DECISIONS, "v")
        print(f"{DECISIONS:,} decisions: {daemon.resident_bytes() / DECISIONS:.1f} resident bytes each")
    started = time.monotonic()
    with Daemon(program, home) as daemon:
        print(f"restart after SIGKILL: {time.monotonic() - started:.2f} s")
        for op in (0, DECISIONS - 1):
            if daemon.call("commit.query", op=str(op), namespace="n")["status"] != "committed":
                sys.exit(f"commit {op} is lost")
        print(f"after the restart: {daemon.resident_bytes() / DECISIONS:.1f} resident bytes each")
        before = daemon.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        print(f"idle: {(daemon.cpu_seconds() - before) / IDLE_SECONDS:.3%} of a core")


def retired(program: str, home: Path) -> None:
    with Daemon(program, home) as daemon:
        for epoch in range(1, EPOCHS + 1):
            daemon.commit(epoch, EPOCH_COMMITS, "v" * 100)
            daemon.call("epoch.retire", fence=daemon.fence, namespace="n", through=epoch - 1)
            if epoch % 5 == 0:
                memory, disk = daemon.resident_bytes() // MEBIBYTE, daemon.disk_bytes() // MEBIBYTE
                print(
                    f"{epoch * EPOCH_COMMITS:>9,} commits, retired: {memory} MiB resident, {disk} MiB on disk"
                )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    for measure in (unretired, retired):
        with tempfile.TemporaryDirectory(dir=sys.argv[2] if len(sys.argv) > 2 else "/var/tmp") as directory:
            measure(sys.argv[1], Path(directory))
