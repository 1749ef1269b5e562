import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import eventually, usage

import smpdc
from smpdc import END, Committed, Tentative, Withdrawn, _chain


def fold(step, tx):
    """Its result depends on the order of all steps so far."""
    tx.put("hash", (value := (tx.get("hash", 0) * 31 + step) % 1_000_003))
    return value


def folded(steps):
    values = [0]
    for step in range(steps):
        values.append((values[-1] * 31 + step) % 1_000_003)
    return values[1:]


def committed(events):
    return [event.value for event in events if isinstance(event, Committed)]


def test_steps_commit_once_and_in_order_across_restarts(daemon, d):
    events, crashes = [], {100, 300}

    def step(number, tx):
        if number in crashes:
            crashes.remove(number)
            daemon.restart()
        return fold(number, tx)

    assert d.speculate("chain", step, steps=500, on=events.append) == 500
    assert committed(events) == folded(500)
    assert not hasattr(events[0], "value") and events[0] == Tentative(0, 0)


def test_a_chain_resumes_and_retires_its_epochs(d, monkeypatch):
    monkeypatch.setattr(_chain, "_EPOCH_STEPS", 8)
    for steps in (1, 37, 37, 200):
        ran = []
        start = d.speculate("chain", fold, steps=0)
        d.speculate("chain", lambda n, tx, ran=ran: (ran.append(n), fold(n, tx)), steps=steps)
        assert ran == list(range(start, steps))
    assert d.get("hash") == folded(200)[-1]
    eventually(lambda: usage(d)["decisions"] <= 24)


def test_twins_commit_each_step_once(join):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda d: d.speculate("chain", fold, steps=300), [join(), join()])) == [300, 300]
    assert join().get("hash") == folded(300)[-1]


def test_a_chain_runs_ahead_of_its_check_and_recomputes(d):
    events, is_ahead = [], threading.Event()

    def step(number, tx):
        if number == 4:
            is_ahead.set()
        tx.put("total", (total := tx.get("total", 0) + tx.get(f"price/{number}", 1)))
        return total

    def check(result):
        assert is_ahead.wait(30)
        if (result.step, result.provisional) == (2, 3):
            d.commit(put={"price/2": 10})
            return False
        return True

    d.speculate("chain", step, steps=6, depth=5, check=check, on=events.append)
    assert events[:5] == [Tentative(at + 1, at) for at in range(5)]
    assert isinstance(events[5], Committed) and Withdrawn(2) in events
    assert committed(events) == [1, 2, 12, 13, 14, 15]


def test_an_error_on_withdrawn_input_does_not_count(d):
    is_tripped = threading.Event()

    def step(number, tx):
        if number == 0:
            return tx.put("divisor", tx.get("input", 0))
        divisor = tx.get("divisor")
        if divisor == 0:
            d.commit(put={"input": 2})
        is_tripped.set()
        return tx.put("result", 10 // divisor) if number == 1 else END

    assert d.speculate("chain", step, check=lambda _: is_tripped.wait(30)) == 2
    assert d.get("result") == 5


def test_an_error_stops_a_chain_with_its_earlier_steps_committed(d):
    with pytest.raises(ZeroDivisionError):
        d.speculate("chain", lambda n, tx: fold(n, tx) / (n - 5))
    with pytest.raises(smpdc.Invalid, match="END"):
        d.speculate("chain", lambda n, tx: fold(n, tx) and END)
    assert (d.get("hash"), usage(d)["branches"]) == (folded(5)[-1], 0)


def test_a_branch_ends_with_its_parent(d):
    with d.branch() as parent:
        parent.put("a", 1)
        child = d.branch(parent.prepare())
        child.put("b", child.get("a") + 1)
    with pytest.raises(smpdc.Conflict):
        child.commit("child")
    with pytest.raises(smpdc.BadState):
        parent.commit("parent")
    assert d.scan("") == {}


def test_a_stage_works_on_uncommitted_items_and_drops_withdrawn_ones(d):
    events = []
    with ThreadPoolExecutor(1) as pool:
        stream = d.stream("in", tentative=True)
        stage = pool.submit(stream.process, lambda item, tx: tx.add("sum", item) or item, on=events.append)
        for item in (100, 7):
            with d.branch() as source:
                source.emit("in", item)
                source.prepare()
                eventually(lambda item=item: Tentative(item, 0) in events)
                assert d.get("sum") is None
                if item == 7:
                    source.commit()
        stream.finish()
        assert stage.result() == 1
    assert (events[1], committed(events), d.get("sum")) == (Withdrawn(0), [7], 7)


def test_a_plain_stage_sees_only_committed_items(d):
    seen = []
    with ThreadPoolExecutor(1) as pool:
        with d.branch() as source:
            source.emit("in", "never")
            source.prepare()
            stage = pool.submit(d.stream("in").process, lambda item, _: seen.append(item))
            d.transact(None, lambda tx: [tx.emit("in", item) for item in ("a", None)])
            d.stream("in").finish()
        assert (stage.result(), seen) == (2, ["a", None])
    with pytest.raises(smpdc.BadState, match="finished"):
        d.transact(None, lambda tx: tx.emit("in", "late"))


def test_an_onlooker_sees_items_come_and_go(daemon, d):
    d.transact(None, lambda tx: tx.emit("s", "old"))
    events, plain = iter(d.stream("s", tentative=True)), iter(d.stream("s"))
    assert next(events).value == next(plain).value == "old"
    for item, end in [
        ("a", smpdc.Branch.abort),
        ("b", lambda _: daemon.restart()),
        ("c", smpdc.Branch.commit),
    ]:
        source = d.branch()
        source.emit("s", item)
        source.prepare()
        assert next(events) == Tentative(item, 1)
        end(source)
        assert item == "c" or next(events) == Withdrawn(1)
    d.stream("s").finish()
    assert [event.value for event in events] == [event.value for event in plain] == ["c"]


def test_a_producer_waits_for_its_consumer(d):
    backlogs = []

    def consume(item, tx):
        backlogs.append(len(d.scan(".smpdc/streams/s/0")))
        return fold(item, tx)

    with ThreadPoolExecutor(1) as pool:
        stage = pool.submit(d.stream("s").process, consume, depth=1)
        d.speculate("source", lambda n, tx: tx.emit("s", n), steps=100, backlog=10)
        d.stream("s").finish()
        assert stage.result() == 100
    assert max(backlogs) <= 10
    assert (d.get("hash"), usage(d)["keys"]) == (folded(100)[-1], 3)
