"""Measures the Python client beside what one would use instead, each on a store of its own."""

import argparse
import asyncio
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from checkpoints import bench_checkpoint
from failover import bench_failover
from turns import compare, rate
from workflows import bench_saver, bench_workflow

import smpdc
import smpdc.aio
from smpdc.testing import Daemon

ROOT = Path(__file__).parents[2]
VALUE = bytes(100)
IN_FLIGHT = 64


@contextmanager
def valkey(program: str, directory: str) -> Iterator[Any]:
    import redis

    with tempfile.TemporaryDirectory(dir=directory) as store, tempfile.TemporaryDirectory() as files:
        socket = f"{files}/socket"
        command = [program, "--port", "0", "--unixsocket", socket, "--dir", store, "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None and not os.path.exists(socket):
                    time.sleep(0.01)
                yield redis.Redis(unix_socket_path=socket, single_connection_client=True)
            finally:
                server.kill()


def bench_commit(directory: str) -> None:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if program is None or find_spec("redis") is None:
        print("commit: skipped, for want of redis-py, or of valkey-server or redis-server")
        return
    numbers, versions = itertools.count(), [0] * (2 + IN_FLIGHT)
    with Daemon(directory=directory) as daemon, valkey(program, directory) as peer, asyncio.Runner() as loop:
        script = peer.script_load((ROOT / "src/lab/bench/commit.lua").read_text())
        peer.set("fence", "secret")
        d = smpdc.open("bench", socket=daemon.socket)
        overlapped = loop.run(smpdc.aio.open("bench", socket=daemon.socket))

        def theirs() -> int:
            keys = (f"op-{next(numbers)}", "fence", "index", "a:version", "b:version", "a", "b")
            if peer.evalsha(script, len(keys), *keys, "secret", versions[0], versions[0], VALUE, VALUE) < 0:
                raise RuntimeError("the peer refused a commit")
            versions[0] += 1
            return 1

        def ours() -> int:
            expect = {"a": versions[1], "b": versions[1]}
            versions[1] = d.commit(f"op-{next(numbers)}", put={"a": VALUE, "b": VALUE}, expect=expect).index
            return 1

        async def lane(at: int) -> int:
            put = {f"a{at}": VALUE, f"b{at}": VALUE}
            for _ in range(20):
                expect = dict.fromkeys(put, versions[at])
                versions[at] = (await overlapped.commit(f"op-{next(numbers)}", put=put, expect=expect)).index
            return 20

        async def lanes() -> int:
            return sum(await asyncio.gather(*map(lane, range(2, 2 + IN_FLIGHT))))

        # Apart, so that the checkpoint after a burst falls in no turn of the first comparison.
        baseline = {f"redis-py, {Path(program).name}": rate(theirs)}
        with d.lead("bench"):
            compare("Guarded commits", "a second", {**baseline, "smpdc": rate(ours)}, rounds=61)
        burst = {f"smpdc.aio, {IN_FLIGHT} in flight": rate(lambda: loop.run(lanes()))}
        compare("Guarded commits", "a second", {**baseline, **burst}, rounds=15)


def bench_chain(directory: str) -> None:
    names = itertools.count()
    with Daemon(directory=directory) as daemon, smpdc.open("bench", socket=daemon.socket) as d:

        def step(_: int, tx: smpdc.Branch) -> None:
            tx.put("total", tx.get("total", 0) + 1)

        def chain(steps: int, depth: int) -> Callable[[], float]:
            return rate(lambda: d.speculate(f"chain-{next(names)}", step, steps=steps, depth=depth))

        subjects = {"serial": chain(100, depth=1), "speculative": chain(5000, depth=256)}
        compare("Steps of a chain", "a second", subjects, rounds=5)


def bench_slow_chain(_: str) -> None:
    sys.path.append(str(ROOT / "tests/powercut"))
    with import_module("powercut").Disk(size_mb=1024) as disk:
        disk.flush_delay(2)
        print("On a disk with flushes of 2 ms:")
        bench_chain(disk.path)


def main() -> None:
    usual = {
        "commit": bench_commit,
        "chain": bench_chain,
        "checkpoint": bench_checkpoint,
        "workflow": bench_workflow,
        "saver": bench_saver,
        "failover": bench_failover,
    }
    suites = {**usual, "slow-chain": bench_slow_chain}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; the last needs root")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"no suite is named {min(unknown)}")
    for name in arguments.suites or usual:
        suites[name](arguments.dir)


if __name__ == "__main__":
    main()
