"""Race these three, and accept when two agree.

python examples/cooperate.py
"""

import math
from collections.abc import Callable
from functools import partial

import smpdc
from smpdc.testing import Daemon


def fetch(source: str, seconds: float, attempt: smpdc.Attempt) -> dict[str, object]:
    attempt.cancelled.wait(seconds)
    return {"winner": source}


def terms(attempt: smpdc.Attempt) -> list[float]:
    return [1 / k**2 for k in range(1, attempt.inputs["n"] + 1)]


with Daemon() as daemon, smpdc.open("cooperate", socket=daemon.socket) as d:
    d.race(
        "fetch", [partial(fetch, "origin", 30), partial(fetch, "mirror", 0.01), partial(fetch, "archive", 20)]
    )
    print("the winner is", d.get("winner"))

    d.commit("setup", put={"n": 100_000})
    ways: list[Callable[[smpdc.Attempt], dict[str, float]]] = [
        lambda attempt: {"sum": sum(terms(attempt)[1:])},  # This one has a bug.
        lambda attempt: {"sum": sum(terms(attempt))},
        lambda attempt: {"sum": math.fsum(terms(attempt))},
    ]
    d.agree("sum", ways, inputs=["n"], absolute=1e-9)
    print("the sum is", d.get("sum"))
