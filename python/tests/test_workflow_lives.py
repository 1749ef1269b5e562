"""Runs that wait, are cancelled, lose their workers, get stuck or expire."""

import collections
import threading
import time

import pytest
from conftest import beside, eventually, python, shell, usage
from workflow_helpers import Box, Person, double, statuses

import smpdc
import smpdc.aio
from smpdc.testing import Daemon


def test_runs_that_sleep_or_wait_hold_no_worker_and_leave_no_timer(d, daemon):
    @d.workflow
    def flow(run, sleeps):
        run.sleep(3600 * sleeps)
        return [run.wait("n", timeout=3600), run.wait("n")]

    handles = [d.start(flow, number == 0, id=f"r{number}") for number in range(200)]
    assert d.serve(idle=0, concurrency=4) == 0
    assert collections.Counter(statuses(daemon).values()) == {"waiting": 199, "sleeping": 1}
    daemon.restart()
    with beside(lambda: d.serve(idle=0.5, concurrency=4)):
        for number in range(1, 200):
            assert d.signal(f"r{number}", "n", number)
            d.signal(f"r{number}", "n", -1) if number > 1 else shell(
                daemon, "runs", "signal", "test", "r1", "n", "-1"
            )
    d.serve(idle=0)
    assert [handle.result(0) for handle in handles[1:]] == [[number, -1] for number in range(1, 200)]
    assert usage(d)["effects"] == 1 and not d.signal("r1", "n")
    assert "no run has the id" in shell(daemon, "runs", "signal", "test", "typo", "n", status=1)


def test_a_wait_times_out_once_and_for_all(d):
    @d.workflow
    def flow(run):
        with pytest.raises(TimeoutError):
            run.wait("late", timeout=0.1)
        return run.wait("go", type=Box), run.wait("late")

    started = d.start(flow, id="r")
    d.serve(idle=0)
    time.sleep(0.15)
    d.signal("r", "late", 1)
    with beside(lambda: d.run(flow, id="r")):
        eventually(lambda: "'go'" in str(d.scan(".smpdc/runs/heads/")))
        d.signal("r", "go", {"anything": 2})
    assert started.result() == (Box(2), 1)


@pytest.mark.parametrize("from_shell", [False, True])
def test_cancelling_fences_the_worker_and_takes_the_children_along(d, daemon, from_shell):
    gate, entered = threading.Event(), threading.Event()
    child = d.workflow(lambda run: run.wait("never", timeout=3600), name="child")

    @d.workflow
    def flow(run):
        run.start(child, id="a/b")
        run.step(lambda: entered.set() or gate.wait())
        run.transact(lambda tx: tx.put("after", 1))

    with beside(lambda: pytest.raises(smpdc.Cancelled, d.run, flow, id="r")):
        entered.wait()
        d.serve(child, idle=0)
        shell(daemon, "runs", "cancel", "test", "r") if from_shell else d.cancel("r")
        gate.set()
    assert (
        statuses(daemon) == {"r": "cancelled", "a/b": "cancelled"}
        and not d.scan("")
        and usage(d)["effects"] == 0
    )
    shell(daemon, "runs", "retry", "test", "r")
    assert d.serve(idle=0) == 1 and d.get("after") == 1 and not d.cancel("r")


def test_a_parent_hears_how_each_child_has_ended(d, daemon):
    child = d.workflow(lambda run, number: run.wait("go") // number, name="child")

    @d.workflow
    def parent(run):
        children, ends = [run.start(child, number, id=f"c{number}") for number in range(3)], []
        for each in children:
            try:
                ends.append(each.result())
            except (ZeroDivisionError, smpdc.Cancelled) as error:
                ends.append(type(error).__name__)
        return ends

    started = d.start(parent)
    d.serve(idle=0, concurrency=1)
    d.signal("c0", "go", 6)
    d.signal("c1", "go", 6)
    d.serve(idle=0, concurrency=1)
    shell(daemon, "runs", "cancel", "test", "c2")
    assert d.serve(idle=0) == 1 and started.result() == ["ZeroDivisionError", 6, "Cancelled"]


def test_a_frozen_worker_is_replaced_and_records_nothing_more(d, daemon):
    source = """
        d = smpdc.open("test")
        def work(tx):
            signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it would stop this thread too late.
            return tx.add("n", 1) or "frozen"
        d.workflow(lambda run: run.transact(work), name="flow")
        print(d.serve(idle=0, lease=0.2))
    """

    def work(tx):
        return tx.add("n", 1) or "fresh"

    started = d.start("flow")
    with python(daemon, source) as frozen:
        eventually(lambda: ") T" in open(f"/proc/{frozen.pid}/stat").read())  # noqa: SIM115
        d.workflow(lambda run: run.transact(work), name="flow")
        eventually(lambda: d.serve(idle=0))
        frozen.send_signal(18)
        assert frozen.stdout.read() == "0\n"
    assert (started.result(), d.get("n")) == ("fresh", 1)


def test_a_run_that_kills_its_workers_is_set_aside(d, daemon):
    source = """
        d = smpdc.open("test")
        d.workflow(lambda run: run.step(os._exit, 9), name="flow")
        d.serve(idle=0.2)
    """
    started, exits = d.start("flow"), []
    while 0 not in exits:
        with python(daemon, source) as worker:
            exits.append(worker.wait())
    with pytest.raises(smpdc.Stuck, match="died 10 times"):
        started.result(0)


def test_a_finished_run_expires_whole_and_its_id_stays_used(d, daemon):
    @d.workflow(keep=0.05)
    def flow(run):
        return [run.step(double, number, pure=True) for number in range(5000)]

    d.run(flow, id="r")
    eventually(lambda: d.serve(idle=0) or not d.keys(".smpdc/runs/"))
    assert statuses(daemon) == {}
    with pytest.raises(smpdc.Expired):
        d.run(flow, id="r")


@pytest.mark.parametrize("from_shell", [False, True])
def test_a_full_domain_fails_no_run_and_deleting_finished_ones_makes_room(from_shell):
    with Daemon(config='[domain]\nmemory_bytes = "1MiB"') as daemon:
        d = smpdc.open("test", socket=daemon.socket, patience=0.2)
        flow = d.workflow(lambda run: run.map(lambda _: "x" * 30_000, range(5)), name="flow")
        with pytest.raises(smpdc.ResourceDenied):
            for number in range(100):
                d.run(flow, id=str(number))
        assert d.runs("done") == d.runs()[:-1] != []
        with pytest.raises(smpdc.BadState, match="cancel it first"):
            d.handle(str(number)).delete()
        if from_shell:
            shell(daemon, "runs", "delete", "test", "--older-than", "0s")
        else:
            [d.handle(id).delete() for id in d.runs("done")]
        assert len(d.run(flow, id=str(number))) == 5 and d.runs() == [str(number)]


def test_a_run_that_cannot_be_recorded_is_stuck_and_its_worker_goes_on(d):
    gone = smpdc.Blob("0" * 64)
    flow = d.workflow(lambda run, early: run.step(lambda: gone) if early else gone, name="flow")
    started = [d.start(flow, early) for early in (True, False)]
    assert d.serve(idle=0) == 0
    for handle in started:
        with pytest.raises(smpdc.Stuck, match="cannot be recorded"):
            handle.result(0)


@pytest.mark.parametrize("from_shell", [False, True])
def test_a_retry_reaches_what_has_stopped_the_run(d, daemon, from_shell):
    calls = collections.Counter()

    def flaky(name):
        calls[name] += 1
        assert calls[name] > 1 or name == "clean up"
        return name

    child = d.workflow(lambda run: run.step(flaky, "child"), name="child")

    @d.workflow
    def flow(run):
        try:
            first = run.step(flaky, "first")
        finally:
            run.step(flaky, "clean up")
        return first, run.start(child).result(), run.wait("ok", type=Person | None).name

    started = d.start(flow, id="r")
    d.signal("r", "other", 1, key="k")
    d.signal("r", "ok", "yes", key="k")
    d.signal("r", "ok", Person(title="Ada", job=""))
    for error in (AssertionError, AssertionError, smpdc.Invalid):
        d.serve(idle=0)
        with pytest.raises(error):
            started.result(0)
        shell(daemon, "runs", "retry", "test", "r") if from_shell else started.retry()
    assert d.run(flow, id="r") == ("first", "child", "Ada") and calls == {
        "first": 2,
        "clean up": 1,
        "child": 2,
    }


def test_a_cancelled_run_starts_no_further_attempt(d):
    attempts = []
    flow = d.workflow(
        lambda run: run.step(lambda: attempts.append(d.cancel("r")) or 1 / 0, retries=5, backoff=0),
        name="flow",
    )
    with pytest.raises(smpdc.Cancelled):
        d.run(flow, id="r")
    assert attempts == [True]
