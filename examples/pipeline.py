"""Three processes read a web server's log, parse it and total it, each on the uncommitted output of the one before.
The middle one and the daemon are killed on the way, and every line still counts once.

python examples/pipeline.py
"""

import multiprocessing
import random
import sys
from collections import Counter
from typing import Any

import smpdc
from smpdc.testing import Daemon

LINES = 1500


def log_line(number: int) -> str:
    draw = random.Random(number)
    return f"GET /{draw.choice(['home', 'search', 'cart'])} 200 {draw.randrange(5000)}"


def read(socket: str) -> None:
    d = smpdc.open("logs", socket=socket, wait=30)
    d.speculate("read", lambda number, tx: tx.emit("lines", log_line(number)), steps=LINES, backlog=200)
    d.stream("lines").finish()


def parse(socket: str) -> None:
    def step(line: str, tx: smpdc.Branch) -> None:
        _, path, _, size = line.split()
        tx.emit("parsed", {"path": path, "bytes": int(size)})

    d = smpdc.open("logs", socket=socket, wait=30)
    d.stream("lines", tentative=True).process(step, backlog=200)
    d.stream("parsed").finish()


def total(socket: str) -> None:
    def step(request: dict[str, Any], tx: smpdc.Branch) -> None:
        tx.add(f"bytes{request['path']}", request["bytes"])
        tx.add("lines", 1)

    smpdc.open("logs", socket=socket, wait=30).stream("parsed", tentative=True).process(step)


def main() -> None:
    with Daemon() as daemon:

        def start(stage: Any) -> multiprocessing.Process:
            process = multiprocessing.Process(target=stage, args=(daemon.socket,), daemon=True)
            process.start()
            return process

        def wait_for(lines: int) -> int:
            return int(next(change.value for change in d.watch("lines") if change.value >= lines))

        d = smpdc.open("logs", socket=daemon.socket)
        reader, parser, totaller = start(read), start(parse), start(total)
        print(f"{wait_for(LINES // 3)} lines are counted: killing the parser", flush=True)
        parser.kill()
        parser = start(parse)
        print(f"{wait_for(2 * LINES // 3)} lines are counted: killing the daemon")
        daemon.restart()
        for process in (reader, parser, totaller):
            process.join()
        totals = d.scan("bytes/")

    expected: Counter[str] = Counter()
    for _, path, _, size in (log_line(number).split() for number in range(LINES)):
        expected[f"bytes{path}"] += int(size)
    if totals != expected:
        sys.exit(f"expected {expected}, not {totals}")
    print(f"{totals}\nall {LINES} lines counted once")


if __name__ == "__main__":
    main()
