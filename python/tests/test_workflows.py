"""Runs and their steps: each happens once, whatever is killed or changed."""

import asyncio
import collections
import json
import math
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from conftest import python, shell, usage
from workflow_helpers import cut_short, double, interrupt, statuses

import smpdc
import smpdc.aio


def test_a_run_happens_once_and_its_id_belongs_to_its_arguments(d):
    calls = []

    @d.workflow
    def flow(run, number, *, extra):
        doubled = run.step(lambda: calls.append(1) or 2 * number)
        run.transact(lambda tx: tx.add("total", doubled))
        return run.map(double, [doubled, extra])

    assert d.run(flow, 2, extra=1, id="a/%") == [8, 2] == d.run("flow", 2, extra=1, id="a/%")
    assert d.start(flow, 2, extra=1, id="a/%").result() == [8, 2] and (calls, d.get("total")) == ([1], 4)
    with pytest.raises(smpdc.KeyUsed, match="other arguments"):
        d.run(flow, 3, extra=1, id="a/%")
    assert d.run(flow, 2, extra=1) == [8, 2] and d.scan("") == {"total": 8} and usage(d)["effects"] == 0


KILLED = """
    d, log, victim, moment = smpdc.open("test"), sys.argv[1], sys.argv[2], int(sys.argv[3])
    commits, propose = iter(range(1000)), smpdc._transport.session.Session.decide

    async def decide(*arguments):
        decision = await propose(*arguments)
        if next(commits) == moment:
            if victim == "daemon":
                os.kill(d.call("daemon.status")["pid"], signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL) if victim != "daemon" else None
        return decision

    smpdc._transport.session.Session.decide = decide

    def act(name):
        with open(log, "a") as file:
            file.write(f"{name} {smpdc.idempotency_key()}\\n")
        return name

    @d.workflow
    def child(run):
        return run.step(act, "child")

    @d.workflow
    def flow(run):
        names = [run.step(act, "first"), *run.map(act, ["a", "b"], concurrency=1), run.step(str, "pure", pure=True)]
        names.append(run.wait("go"))
        run.transact(lambda tx: (tx.add("total", 1), tx.effect("mail", "sent")))
        run.sleep(0.06)
        return [*names, run.start(child).result(), run.step(act, "last")]

    d.signal("r", "go", "signal", key="only")
    if sys.argv[4] == "run":
        d.run(flow, id="r")
    else:
        started = d.start(flow, id="r")
        while started.status() != "done":
            d.serve(idle=0.1)
"""


@pytest.mark.parametrize(("victim", "way"), [("worker", "run"), ("worker", "serve"), ("daemon", "serve")])
def test_a_kill_after_any_commit_repeats_nothing_that_was_recorded(join, daemon, tmp_path, victim, way):
    for moment in range(100):
        d, log = join(), tmp_path / str(moment)
        with python(daemon, KILLED, log, victim, moment, way) as worker:
            was_killed = False
            while worker.poll() is None:
                if was_killed := was_killed or daemon._processes[0].poll() is not None:
                    daemon.restart()
                    break
                time.sleep(0.002)
            was_killed |= worker.wait() == -9
            assert worker.returncode in (0, -9), worker.stderr.read()
        with python(daemon, KILLED, log, victim, -1, way) as worker:
            assert worker.wait() == 0, worker.stderr.read()
        assert d.handle("r").result(0) == ["first", "a", "b", "pure", "signal", "child", "last"]
        lines = log.read_text().splitlines()
        assert [line.split()[0] for line in dict.fromkeys(lines)] == ["first", "a", "b", "child", "last"]
        # The child runs beside its parent, whose commit can be the one that kills.
        assert (
            len([line for line in lines if "child" not in line]) == 4
            and len({it.split()[1] for it in lines}) == 5
        )
        assert (
            d.get("total") == 1 and len(d.call("effect.list", domain="test", target="mail")["effects"]) == 1
        )
        d.destroy()
        if not was_killed:
            break
    assert 10 < moment < 99


def test_a_step_that_runs_at_most_once_stops_the_run_for_a_person(d, daemon):
    charges = []

    def charge():
        charges.append(1)
        interrupt() if len(charges) < 3 else None
        return "charged"

    def flow(run):
        try:
            return run.step(charge, at_most_once=True)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            return "swallowed"

    for id in ("again", "by hand"):
        cut_short(d, flow, id=id)
        for _ in range(2):
            with pytest.raises(smpdc.Stuck, match="in doubt"):
                d.run("flow", id=id)
    assert statuses(daemon) == {"again": "stuck", "by hand": "stuck"} and len(charges) == 2
    shell(daemon, "runs", "retry", "test", "again")
    shell(daemon, "runs", "retry", "test", "by hand", "--result", '"paid"')
    assert d.serve(idle=0) == 2 and len(charges) == 3
    assert [d.handle(id).result() for id in ("again", "by hand")] == ["charged", "paid"]


@pytest.mark.parametrize(
    "changed",
    [
        lambda run: run.step(str, 1),
        lambda run: run.step(double, 2),
        lambda run: run.map(double, [1]),
        lambda run: run.sleep(0),
        lambda run: run.step(double, 1),
        lambda run: (run.step(double, 1), run.step(lambda: len("a") - 1)),
        lambda run: (run.step(double, 1), run.step(lambda: len("a") + 1), run.step(double, 1)),
        lambda run: (run.step(double, 1), run.step(lambda: len("a") + 1), run.map(double, [2, 1])),
        lambda run: 1 / 0,
    ],
)
def test_changed_code_is_caught_and_the_old_code_goes_on(d, changed):
    def flow(run):
        return run.step(double, 1), run.step(lambda: len("a") + 1), run.map(double, [1, 2])

    cut_short(d, lambda run: (flow(run), interrupt()))
    with pytest.raises(smpdc.Stuck, match="has changed: step"):
        d.run(d.workflow(changed, name="flow"), id="r")
    assert d.run(d.workflow(flow), id="r") == (2, 2, [2, 4])


def test_a_lambda_counts_by_the_variables_that_it_refers_to(d):
    def over(urls):
        def flow(run):
            for url in urls:
                run.step(lambda: url.upper())  # noqa: B023
            interrupt()

        return flow

    cut_short(d, over("ab"))
    with pytest.raises(smpdc.Stuck, match="step 1"):
        d.run(d.workflow(over("ba")), id="r")


class Refusal(Exception):
    def __init__(self, *, code, response):
        super().__init__(code)
        self.code, self.response = code, response

    def __str__(self):
        return f"{self.code} from {type(self.response).__name__}"


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "gone", "path"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "x", 0),
        Refusal(code=429, response=object()),
    ],
)
def test_a_steps_exception_is_recorded_after_its_retries_and_a_retry_runs_it_again(d, daemon, error):
    attempts, caught = [], []

    def flaky():
        attempts.append(smpdc.idempotency_key())
        if len(attempts) <= 3:
            raise error
        return "fine"

    @d.workflow
    def flow(run):
        try:
            return run.step(flaky, retries=2, backoff=0)
        except type(error) as again:
            caught.append((str(again), again.args, getattr(again, "code", None)))
            interrupt() if len(caught) == 1 else None
            raise

    for expected in (KeyboardInterrupt, type(error), type(error)):
        with pytest.raises(expected):
            d.run(flow, id="r")
    assert caught == [(str(error), error.args, getattr(error, "code", None))] * 2 and len(attempts) == 3
    shown = shell(daemon, "runs", "show", "test", "r", "--json")
    assert (
        shown["status"] == "failed"
        and str(error) in shown["steps"][0]["error"]
        and shown["steps"][0]["attempts"] == 3
    )
    assert "flaky" in shell(daemon, "runs", "show", "test", "r")
    d.handle("r").retry()
    assert d.run(flow, id="r") == "fine" and len(set(attempts)) == 1


def test_a_map_runs_side_by_side_and_keeps_what_has_succeeded(d):
    together, calls = threading.Barrier(4), collections.Counter()

    def fetch(number):
        calls[number] += 1
        if calls[number] == 1:
            together.wait(30)
            time.sleep(60 * (number == 3))
            assert number != 1, "broken"
        return number

    flow = d.workflow(lambda run: run.map(fetch, range(4), timeout=1), name="flow")
    with pytest.raises(AssertionError, match="broken"):
        d.run(flow, id="r")
    d.handle("r").retry()
    assert d.run(flow, id="r") == [0, 1, 2, 3] and calls == {0: 1, 1: 2, 2: 1, 3: 2}


def test_a_step_starts_only_once_the_pure_ones_before_it_are_durable(d):
    def recorded():
        return len(d.keys(".smpdc/runs/data/r/steps/"))

    @d.workflow
    def flow(run):
        for number in range(3000):
            run.step(double, number, pure=True)
        return run.step(recorded)

    assert d.run(flow, id="r") == 3000 and usage(d)["decisions"] < 1000


def test_mistakes_are_named(d):
    def generator():
        yield

    for words, function in [
        ("not a step", lambda run: run.step(lambda: run.step(double, 1))),
        ("generator", lambda run: run.step(generator)),
        ("use smpdc.aio", lambda run: run.step(asyncio.sleep, 0)),
        ("cannot store object", lambda run: run.step(object)),
        ("cannot have retries", lambda run: run.step(double, 1, at_most_once=True, retries=1)),
        ("only a step", lambda run: smpdc.idempotency_key()),
        ("cannot sleep", lambda run: run.sleep(math.nan)),
        ("no workflow", lambda run: run.start(double)),
    ]:
        with pytest.raises((TypeError, smpdc.Error), match=words):
            d.run(d.workflow(function, name="flow"))
    with pytest.raises(TypeError, match="@d.workflow"):
        d.start(double)
    with pytest.raises(smpdc.Invalid, match="128 bytes"):
        d.run("flow", id="")


def test_runs_and_a_graph_that_format_2_has_stored_go_on(daemon):
    daemon.stop()
    shutil.rmtree(daemon.data)
    backup = Path(__file__).parent / "golden/runs-2.backup"
    shell(daemon, "restore", str(backup), "--data", daemon.data)
    daemon.start()
    if os.geteuid() != 0:
        pytest.skip("root made its domain")
    with python(daemon, (backup.parent / "write_runs.py").read_text(), "resume") as program:
        assert program.wait() == 0, program.stderr.read()
