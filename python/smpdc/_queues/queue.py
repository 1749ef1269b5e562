"""A work queue: the effects of one target."""

import math
import operator
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

from .. import _handoff
from .._commits.branch import Branch, Policy, effect_fields
from .._commits.calls import check_function
from .._commits.keys import admit
from .._errors import BadState, Cancelled, NotFound, Stuck
from .._results import CommitKey, DeadLetter, Job, moment
from .._transport.link import Fields
from .._transport.session import PAGE_ITEMS, POLL_MS, Session
from .._values import check_name, check_positive, check_seconds, convert, decode, encode, milliseconds
from .claims import Claim, Leases
from .dispatch import Dispatcher, Idleness
from .job import Worker

KEEP_SECONDS = 24 * 3600.0
_ATTEMPTS_MAX = 2**32 - 1
Status = Literal["pending", "delivering", "unknown", "failed", "acknowledged", "cancelled"]


class Queue:
    """Jobs that are each worked off exactly once. `Branch.effect` adds one as part of a larger commit."""

    def __init__(self, session: Session, fence: Callable[[], str | None], name: str) -> None:
        self._session = session
        self._fence = fence
        self._name = check_name("a queue's name", name)
        _handoff.listen()

    async def put(
        self,
        payload: object,
        *,
        key: str | CommitKey | None = None,
        order: str | None = None,
        policy: Policy = "at_least_once",
        delay: float = 0.0,
        priority: int = 0,
        keep: float = KEEP_SECONDS,
    ) -> str:
        """Adds a job that is due after `delay`, and returns its `Job.key`. A higher `priority` goes first.

        Jobs with the same `order` run one at a time, as they were put. `policy` says whether its function may run
        again: freely, with `Job.ask_first`, or not at all. Its result can be read for `keep` seconds.
        """
        check_seconds(keep=keep)
        session, fence = self._session, self._fence()
        effect = effect_fields(0, self._name, payload, "job", policy, order, None, delay, priority)
        admitted = None if key is None else await admit(session, fence, key)
        done = await session.propose(
            fence, admitted, {"effects": [{**effect, "keep_ms": milliseconds(keep)}]}
        )
        return done.effect_keys["job"]

    async def work(
        self,
        body: Callable[[Job, Branch], Awaitable[object] | object],
        *,
        then: Callable[[Any, Branch], Awaitable[object] | object] | None = None,
        jobs: int | None = None,
        idle: float | None = None,
        lease: float = 30.0,
        attempts: int = 5,
        concurrency: int = 1,
        backoff: float | None = None,
        timeout: float | None = None,
        type: Any = None,
    ) -> int:
        """Runs `body(job, branch)` on each job, `concurrency` at once. One commit has its writes and acknowledges the job.

        `then(result, branch)` adds to that commit, and runs again by itself after a conflict. It is the place to
        update keys that others write too, where `body` should act only once.

        It returns the number done, after `jobs` of them or `idle` seconds without one. After an exception or the
        `timeout`, a job comes back in `backoff` seconds, which double, or is set aside once it has been started
        `attempts` times. A dead worker's job comes back at once, and a frozen one's after `lease` seconds.
        Payloads are made into a `type`.
        """
        check_positive(lease=lease, attempts=attempts, concurrency=concurrency, timeout=timeout)
        check_seconds(backoff=backoff, timeout=timeout)
        for function in (body,) if then is None else (body, then):
            check_function(function)
        session, attempts = self._session, math.ceil(min(attempts, _ATTEMPTS_MAX))
        worker = Worker(
            session, self._fence(), self._name, body, then, type, lease, attempts, backoff, timeout
        )
        leases = Leases(session, lease)

        async def run_job(claim: Claim) -> bool:
            async with _handoff.work(session.runtime, has_begun=True):
                return await worker.run_job(claim)

        with leases.in_use():
            terms = {"target": self._name, "attempts_max": attempts}
            dispatcher = Dispatcher(session, leases, Idleness(idle), run_job, **terms)
            try:
                async with _handoff.work(session.runtime):
                    return await dispatcher.run(
                        concurrency, math.inf if jobs is None else jobs, in_place=concurrency == 1
                    )
            finally:
                await dispatcher.close(counts=True)

    async def status(self, key: str) -> Status:
        status: Status = (await self._session.ask("effect.get", effect_key=key))["status"]
        return status

    async def result(self, key: str, *, timeout: float | None = None, type: Any = None) -> Any:
        """Waits for a job, and returns what its function did. It raises `Stuck` for one that is set aside."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            wait_ms = milliseconds(min(deadline - time.monotonic(), POLL_MS / 1000))
            job = await self._session.ask("effect.get", effect_key=key, wait_ms=wait_ms)
            match job["status"]:
                case "acknowledged" if "error" in job and "result" not in job:
                    raise BadState(f"job {key} is done, but its result was not kept: {job['error']}")
                case "acknowledged":
                    return convert("the job's result", decode(job.get("result")), type)
                case "cancelled":
                    raise Cancelled(f"job {key} was cancelled")
                case "failed" | "unknown":
                    raise Stuck(f"job {key} is set aside: {job.get('error', job['status'])}")
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {key} is still {job['status']} after {timeout} s")

    async def cancel(self, key: str) -> bool:
        """Ends a job, even a running one, so that it commits nothing. False if it is done already."""
        with suppress(BadState):
            await self._session.ask("effect.cancel", effect_key=key)
            return True
        return False

    async def stuck(self) -> list[str]:
        """The keys of the jobs that wait for `resolve`: they failed, or nobody knows whether they ran."""
        return [job["effect_key"] for job in await self._set_aside(values=False)]

    async def dead_letters(self) -> list[DeadLetter]:
        """The jobs that are `stuck`, each with its payload, error and time."""
        return [
            DeadLetter(
                job["effect_key"],
                decode(job["payload"]),
                job.get("error") or job["status"],
                moment(job["time_ms"]),
            )
            for job in await self._set_aside(values=True)
        ]

    async def _set_aside(self, *, values: bool) -> list[Fields]:
        jobs, wanted = [], {"target": self._name, "limit": PAGE_ITEMS, "values": values}
        for status in ("failed", "unknown"):
            page: Fields = {"more": True, "cursor": None}
            while page["more"]:
                page = await self._session.ask("effect.list", status=status, cursor=page["cursor"], **wanted)
                jobs += page["effects"]
        return jobs

    async def resolve(self, key: str, outcome: Literal["retry", "acknowledged"]) -> None:
        """Runs a stuck job again, or counts it as done."""
        await self._session.ask("effect.resolve", effect_key=key, outcome=outcome)

    async def limit(
        self, *, concurrency: int | None = None, rate: int | None = None, per: float = 1.0
    ) -> None:
        """Across all workers, lets `concurrency` jobs run at once, and `rate` start in any `per` seconds.

        It replaces the queue's earlier limits.
        """
        check_positive(concurrency=concurrency, rate=rate, per=per)
        check_seconds(per=per)
        pace = None if rate is None else {"count": rate, "per_ms": milliseconds(per)}
        await self._session.ask("queue.limit", target=self._name, concurrency=concurrency, rate=pace)

    async def schedule(
        self,
        name: str,
        cron: str,
        payload: object = None,
        *,
        time_zone: str = "UTC",
        catch_up: int = 1000,
        policy: Policy = "at_least_once",
        priority: int = 0,
        keep: float = KEEP_SECONDS,
    ) -> datetime:
        """Has the daemon put one job for each tick of a cron pattern, and returns the next tick.

        Of the ticks that pass while the daemon is away, the latest `catch_up` still fire.
        """
        check_seconds(keep=keep)
        job = {
            "payload": encode(payload),
            "policy": policy,
            "priority": operator.index(priority),
            "keep_ms": milliseconds(keep),
        }
        times = {"cron": cron, "time_zone": str(time_zone), "catch_up": catch_up}
        return moment(
            (await self._session.ask("queue.schedule", target=self._name, name=name, **times, **job))[
                "next_ms"
            ]
        )

    async def unschedule(self, name: str) -> None:
        """Removes a schedule, if it is there. The jobs that it has put stay."""
        with suppress(NotFound):
            await self._session.ask("queue.unschedule", target=self._name, name=name)
