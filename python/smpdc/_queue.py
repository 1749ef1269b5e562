"""A work queue: the effects of one target."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from ._branch import Branch
from ._errors import BadState, Denied, InDoubt, Rejected, ResourceDenied, StaleOwner, Unavailable
from ._link import Fields
from ._results import CommitKey, Job
from ._session import PAGE_ITEMS, POLL_MS, Session
from ._transact import transact
from ._values import check_name, check_positive, commit_key, decode, encode, milliseconds

logger = logging.getLogger("smpdc")


class Queue:
    """Jobs that are each worked off exactly once. `Branch.effect` adds one as part of a larger commit."""

    def __init__(self, session: Session, fence: Callable[[], str | None], name: str) -> None:
        self._session = session
        self._fence = fence
        self._name = check_name("a queue's name", name)

    async def put(
        self, payload: object, *, key: str | CommitKey | None = None, order: str | None = None
    ) -> str:
        """Adds a job and returns its `Job.key`. Jobs with the same `order` run one at a time, as they were put."""
        fence = self._fence()
        effect = {"name": "job", "target": self._name, "payload": encode(payload), "order": order}
        key = await self._session.fresh_key(fence) if key is None else commit_key(key)
        return (await self._session.propose(fence, key, {"effects": [effect]})).effect_keys["job"]

    async def work(
        self,
        body: Callable[[Job, Branch], Awaitable[object] | object],
        *,
        jobs: int | None = None,
        idle: float | None = None,
        lease: float = 30.0,
        attempts: int = 5,
    ) -> int:
        """Runs `body(job, branch)` on each job. One commit has its writes and acknowledges the job.

        It returns the number done, after `jobs` of them or `idle` seconds without one. An exception is logged
        and its job comes back later, or is set aside once it has had its `attempts`. A dead worker's job comes
        back after `lease` seconds.
        """
        check_positive(lease=lease, attempts=attempts)
        fence, done = self._fence(), 0
        claims = _Claims(self._session.child(), self._name, lease)
        try:
            while jobs is None or done < jobs:
                claimed = await claims.next(idle)
                if claimed is None:
                    break
                done += await self._run(fence, claimed, body, attempts)
        finally:
            claims.session.close()
        return done

    async def _run(
        self, fence: str | None, claimed: Fields, body: Callable[[Job, Branch], object], attempts: int
    ) -> bool:
        claim, ask_first = claimed["claim"], claimed["action"] == "query"

        def run(branch: Branch) -> object:
            job = Job(decode(claimed["payload"]), claimed["effect_key"], claimed["attempt"], ask_first)
            return body(job, branch)

        try:
            await transact(self._session, fence, None, run, settles=[claim])
            return True
        except (Unavailable, InDoubt, StaleOwner, ResourceDenied, Denied):
            raise
        except Exception as error:
            if isinstance(error, Rejected) and error.decision and error.decision["reason"] == "claim":
                return False
            attempt = claimed["attempt"]
            logger.exception(
                "job %s of queue %s failed in attempt %d", claimed["effect_key"], self._name, attempt
            )
        with suppress(BadState):
            outcome = "failed" if attempt >= attempts else "unknown"
            await self._session.ask("effect.settle", claim=claim, outcome=outcome)
        return False

    async def stuck(self) -> list[str]:
        """The keys of the jobs that wait for `resolve`: they failed, or nobody knows whether they ran."""
        keys = []
        for status in ("failed", "unknown"):
            page: Fields = {"more": True, "cursor": None}
            while page["more"]:
                page = await self._session.ask(
                    "effect.list", target=self._name, status=status, cursor=page["cursor"], limit=PAGE_ITEMS
                )
                keys += [effect["effect_key"] for effect in page["effects"]]
        return keys

    async def resolve(self, key: str, outcome: Literal["retry", "acknowledged"]) -> None:
        """Runs a stuck job again, or counts it as done."""
        await self._session.ask("effect.resolve", effect_key=key, outcome=outcome)


class _Claims:
    """Takes jobs one at a time, and keeps the lease of the latest alive."""

    def __init__(self, session: Session, target: str, lease: float) -> None:
        self.session = session
        self._target = target
        self._lease_ms = milliseconds(lease)
        self._claim: str | None = None
        session.keep_up(lease / 3, self._extend)

    async def next(self, idle: float | None) -> Fields | None:
        self._claim = None
        deadline = math.inf if idle is None else time.monotonic() + idle
        while True:
            wait_ms = milliseconds(min(deadline - time.monotonic(), POLL_MS / 1000))
            found = await self.session.ask(
                "effect.claim", target=self._target, lease_ms=self._lease_ms, wait_ms=wait_ms
            )
            if found["effects"]:
                claimed: Fields = found["effects"][0]
                self._claim = claimed["claim"]
                return claimed
            if time.monotonic() >= deadline:
                return None

    async def _extend(self) -> None:
        if (claim := self._claim) is not None:
            await self.session.ask("effect.extend", claim=claim, lease_ms=self._lease_ms)
