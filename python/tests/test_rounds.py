import asyncio

import pytest
from conftest import eventually

import smpdc
import smpdc.aio


def test_a_race_commits_once_and_cancels_its_losers(d):
    seen = []

    def fast(attempt):
        seen.append(attempt.inputs.get("config"))
        d.commit("rival", put={"config": 7})
        return {"x": attempt.inputs.get("config")}

    def slow(attempt):
        attempt.cancelled.wait()
        return {"x": "late"}

    done = d.race("op", [slow, fast, lambda _: 1 / 0], inputs=["config"])
    assert (done.value, d.get("x"), seen) == ({"x": 7}, 7, [None, 7])
    assert d.race("op", [fast]) == smpdc.Earlier(done.index)
    eventually(lambda: not d.call("flow.list")["flows"])


def test_agreement_outvotes_a_wrong_candidate(d):
    candidates = [lambda _, x=x: {"x": {"loss": [x, 2]}} for x in (0.9, 0.1 + 0.2, 0.3)]
    with pytest.raises(smpdc.NotCommitted, match="differs"):
        d.agree("op", candidates)
    assert d.agree("op", candidates, absolute=1e-9).value["x"]["loss"] == pytest.approx([0.3, 2])
    assert d.call("round.evidence", domain=d.name, op="op")["outcome"]["state"] == "verified"


def test_a_round_with_no_result_names_its_cause(d):
    with pytest.raises(smpdc.NotCommitted, match="ZeroDivisionError") as caught:
        d.race("op", [lambda _: 1 / 0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(smpdc.NotCommitted, match="ran out"):
        d.race("op", [lambda attempt: attempt.cancelled.wait()], timeout=0.05)
    with pytest.raises(smpdc.Invalid, match="plain functions"):
        d.race("op", [])
    assert d.query("op") == "absent"


def test_asyncio(daemon):
    async def main():
        async with await smpdc.aio.open("test", socket=daemon.socket) as d:
            return await d.agree("op", [lambda _: {"x": 1}] * 3, needed=3)

    assert asyncio.run(main()).value == {"x": 1}
