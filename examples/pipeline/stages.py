"""Three stages read a web server's log, parse it and total it, each on the uncommitted output of the one before."""

import os
import random
import sys
import time
from collections import Counter
from typing import Any

import smpdc

LINES = int(os.getenv("LINES_IN_LOG", "5000"))


def log_line(number: int) -> str:
    draw = random.Random(number)
    return f"GET /{draw.choice(['home', 'search', 'cart'])} 200 {draw.randrange(5000)}"


def read(d: smpdc.Domain) -> None:
    def step(number: int, tx: smpdc.Branch) -> None:
        time.sleep(0.002)  # Slow enough to be killed on the way.
        tx.emit("lines", log_line(number))

    d.speculate("read", step, steps=LINES, backlog=200)
    d.stream("lines").finish()


def parse(d: smpdc.Domain) -> None:
    def step(line: str, tx: smpdc.Branch) -> None:
        _, path, _, size = line.split()
        tx.emit("parsed", {"path": path, "bytes": int(size)})

    with d.lead("parser"):  # The standby waits here.
        d.stream("lines", tentative=True).process(step, backlog=200)
        d.stream("parsed").finish()


def total(d: smpdc.Domain) -> None:
    def step(request: dict[str, Any], tx: smpdc.Branch) -> None:
        tx.add(f"bytes{request['path']}", request["bytes"])
        tx.add("lines", 1)

    d.stream("parsed", tentative=True).process(step)


def report(d: smpdc.Domain) -> None:
    expected: Counter[str] = Counter()
    for _, path, _, size in (log_line(number).split() for number in range(LINES)):
        expected[f"bytes{path}"] += int(size)
    if (totals := d.scan("bytes/")) != expected:
        sys.exit(f"expected {expected}, not {totals}")
    print(f"{totals}\nall {d.get('lines')} lines counted once")


if __name__ == "__main__":
    with smpdc.open("logs", wait=30) as domain:
        {"read": read, "parse": parse, "total": total, "report": report}[sys.argv[1]](domain)
