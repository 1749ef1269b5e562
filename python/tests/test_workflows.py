import asyncio
import collections
import dataclasses
import datetime
import enum
import json
import math
import os
import shutil
import threading
import time
import uuid
import zoneinfo
from pathlib import Path

import msgspec
import pydantic
import pytest
from conftest import beside, eventually, python, shell, usage

import smpdc
import smpdc.aio
from smpdc.testing import Daemon


def double(number):
    return 2 * number


def statuses(daemon):
    return {run["id"]: run["status"] for run in shell(daemon, "runs", "list", "test", "--json")["runs"]}


def interrupt():
    raise KeyboardInterrupt


def cut_short(d, function, *args, id="r"):
    with pytest.raises(KeyboardInterrupt):
        d.run(d.workflow(function, name="flow"), *args, id=id)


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


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    anything: object


class Model(pydantic.BaseModel):
    raw: bytes
    more: dict


class Pair(msgspec.Struct):
    left: object


class Price(msgspec.Struct):
    cents: int

    def __post_init__(self):
        self.cents *= 100


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(alias="title")
    title: str = pydantic.Field(alias="job")
    home: pydantic.HttpUrl | None = None
    _visits: int = 0


VALUES = [
    {"z": (1, [2.0, b"\xff"]), "a": {3: {4}, (5,): None}},
    [
        uuid.UUID(int=1),
        datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        math.inf,
        2**80,
    ],
    Box(Model(raw=b"\0\xff", more={"pair": Pair(Colour.RED)})),
    collections.namedtuple("Point", "x y")(1, datetime.timedelta(3)),
    "é" * (3 << 20),
]


def test_values_of_any_size_have_the_same_types_in_a_replay(d, daemon):
    seen, blob = [], d.store(b"weights")

    def flow(run, given):
        seen.append([given, *(run.step(lambda at: VALUES[at], at) for at in range(len(VALUES)))])
        interrupt() if len(seen) == 1 else None
        return [*seen[-1], run.step(lambda: [blob])]

    cut_short(d, flow, VALUES)
    daemon.restart()
    blob = d.store(b"weights")
    result = d.run("flow", VALUES, id="r")
    assert [repr(each) for each in seen] == [repr([VALUES, *VALUES])] * 2 and result == d.handle("r").result()
    assert usage(d)["memory_bytes"] < 1 << 20 and usage(d)["blobs"] == 4
    assert shell(daemon, "runs", "show", "test", "r", "--json")["steps"][4]["result"] == VALUES[4]


def test_a_class_that_the_program_lacks_stops_the_run_and_is_never_imported(d, daemon):
    source = """
        import dataclasses
        d = smpdc.open("test")
        if sys.argv[1] == "first":
            Secret = dataclasses.make_dataclass("Secret", ["x"])
        d.run(d.workflow(lambda run: (run.step(lambda: Secret(1)), sys.exit(sys.argv[1])), name="flow"), id="r")
    """
    for turn, words in [("first", "first"), ("second", "has not defined"), ("first", "first")]:
        with python(daemon, source, turn) as worker:
            assert words in worker.stderr.read().splitlines()[-1]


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


def test_tasks_of_an_asyncio_run_keep_their_own_steps_whatever_their_speed(daemon):
    calls = []

    async def fetch(name, seconds):
        calls.append(name)
        await asyncio.sleep(seconds)
        return name

    async def main():
        async with await smpdc.aio.open("test", socket=daemon.socket) as d:

            @d.workflow
            async def flow(run):
                async def lane(name, seconds):
                    return await run.step(fetch, name, seconds) + await run.step(fetch, name.upper(), 0)

                async def count(tx):
                    tx.put("n", await tx.get("n", 0) + 1)

                first = await asyncio.gather(lane("a", 0.1), lane("b", 0), run.sleep(0.15), run.wait("go"))
                with pytest.raises(TimeoutError):
                    await run.step(fetch, "slow", 60, timeout=0.01)
                await run.transact(count)
                return [*first, await run.map(double, [1, 2])]

            started = await d.start(flow, id="r")
            assert await d.serve(idle=0.3) == 0 and await started.status() == "waiting"
            await d.signal("r", "go", b"now")
            assert await d.serve(idle=0) == 1 and await d.get("n") == 1
            return await started.result()

    assert asyncio.run(main()) == ["aA", "bB", None, b"now", [2, 4]] and calls == ["a", "b", "B", "A", "slow"]


def test_a_cancelled_asyncio_worker_hands_its_runs_back_at_once(d, daemon):
    async def main():
        async with await smpdc.aio.open("test", socket=daemon.socket) as other:
            entered = asyncio.Barrier(3)

            @other.workflow
            async def flow(run):
                await entered.wait()
                await asyncio.sleep(60)

            await other.start(flow, id="served")
            tasks = [asyncio.create_task(work) for work in (other.serve(), other.run(flow, id="here"))]
            await entered.wait()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert statuses(daemon) == {"served": "pending", "here": "pending"}

    asyncio.run(main())
    d.workflow(lambda run: 1, name="flow")
    assert d.serve(idle=0) == 2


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


def test_an_instance_comes_back_as_it_was_and_is_not_made_anew(d):
    person, box = Person(title="Ada", job="Dr"), dataclasses.make_dataclass("Plain", ["x"])(1)
    person._visits, box.more = 5, 2
    values = [Price(1), person, Person(title="", job="", home="https://a.example"), box]
    values += [collections.Counter("aab"), collections.defaultdict(list, a=[1])]
    again = d.run(d.workflow(lambda run: run.step(lambda: values), name="flow"))
    assert repr(again) == repr(values) and (again[1]._visits, again[3].more) == (5, 2)
    assert again[1].model_dump(exclude_unset=True) == {"name": "Ada", "title": "Dr"}


def test_a_validation_error_and_a_group_can_be_caught_by_their_classes(d):
    def fail():
        raise ExceptionGroup("both", [KeyError(1), OSError("gone")])

    @d.workflow
    def flow(run):
        with pytest.raises(pydantic.ValidationError) as invalid:
            run.step(Person, title=1, job="")
        with pytest.raises(ExceptionGroup) as group:
            run.step(fail)
        return invalid.value.errors()[0]["loc"], repr(group.value.exceptions)

    assert d.run(flow) == (("title",), "(KeyError(1), OSError('gone'))")


def test_arguments_count_by_their_content_and_class_in_any_process(d, daemon, monkeypatch):
    source = 'd = smpdc.open("test"); d.run(d.workflow(lambda run, *_: 1, name="flow"), {1: "a"}, set("wxyz"), id="r")'
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        with python(daemon, source) as program:
            assert program.wait() == 0, program.stderr.read()
    for id, (first, second) in enumerate([({(0, 0): 1}, {(5, 7): 1}), (Box(1), Pair(1)), (2**80, 2**81)]):
        d.start("flow", first, id=str(id))
        with pytest.raises(smpdc.KeyUsed):
            d.start("flow", second, id=str(id))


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


async def after(seconds, value):
    await asyncio.sleep(seconds)
    return value


async def racing(run):
    async def follow(task):
        return await task, await run.step(uuid.uuid4)

    tasks = [asyncio.create_task(run.step(after, seconds, name)) for seconds, name in [(0.1, "a"), (0, "b")]]
    return await asyncio.gather(*map(follow, tasks))


async def pooled(run):
    waiting, done = [0.08, 0.01, 0.03, 0.02], []

    async def work():
        while waiting:
            seconds = waiting.pop()
            done.append(await run.step(after, seconds, seconds))
            done.append(await run.map(double, [len(done)]))

    await asyncio.gather(work(), work())
    return done + [await each for each in asyncio.as_completed([run.step(after, it, it) for it in (0.05, 0)])]


async def impatient(run):
    ends = []
    for call in (lambda: run.step(after, 0.3, "late", at_most_once=True), lambda: run.wait("never")):
        try:
            ends.append(await asyncio.wait_for(call(), 0.1))
        except TimeoutError:
            ends.append("gave up")
    return ends


async def swallowing(run):
    while isinstance((await asyncio.gather(run.sleep(0.1), return_exceptions=True))[0], BaseException):
        pass
    return "slept"


@pytest.mark.parametrize("body", [racing, pooled, impatient, swallowing])
def test_an_asyncio_replay_sees_what_the_first_run_did(daemon, body):
    seen = []

    async def main():
        async with await smpdc.aio.open("test", socket=daemon.socket) as d:

            @d.workflow
            async def flow(run):
                seen.append(await body(run))
                await run.sleep(0.4)

            started = await d.start(flow)
            while await started.status() not in ("done", "stuck", "failed"):
                await d.serve(idle=0.05)
            await started.result()

    asyncio.run(main())
    assert len(seen) > 1 and all(each == seen[0] for each in seen) and "late" not in seen[0]
