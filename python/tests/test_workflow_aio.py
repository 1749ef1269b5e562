"""Workflows on asyncio."""

import asyncio
import uuid

import pytest
from workflow_helpers import double, statuses

import smpdc
import smpdc.aio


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
