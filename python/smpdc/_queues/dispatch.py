"""A worker's loop: claim what is due, and work on several claims at once."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from .. import _handoff
from .._errors import Unavailable
from .._transport.link import Completion, Fields, Reply, Task
from .._transport.session import PAGE_ITEMS, POLL_MS, Backoff, Session
from .._values import milliseconds
from .claims import HAND_BACK_SECONDS, Claim, Leases, hand_back

# How soon a worker that waits for more claims sees that its work has ended.
_BUSY_POLL_SECONDS = 0.1
_POLL_SECONDS_MIN = 0.01
# A worker that is asked to finish waits for the answer, which may bring it a job.
_IDLE_POLL_SECONDS = 0.25 if _handoff.IS_SUPERVISED else POLL_MS / 1000


class Idleness:
    """Tells some dispatchers when none of them has had anything to do for long enough."""

    def __init__(self, seconds: float | None, dispatchers: int = 1) -> None:
        self.busy: set[Claim] = set()
        self.is_over = False
        self._seconds = math.inf if seconds is None else seconds
        self._dispatchers = dispatchers
        self.restart()

    def restart(self) -> None:
        self._deadline = time.monotonic() + self._seconds
        # Those who have found nothing by the deadline. It is replaced, so that no earlier look counts.
        self.unemployed: set[object] = set()

    def poll_seconds(self, dispatcher: object) -> float:
        if self.busy:
            return _BUSY_POLL_SECONDS
        least = _POLL_SECONDS_MIN if dispatcher in self.unemployed else 0
        return min(max(self._deadline - time.monotonic(), least), _IDLE_POLL_SECONDS)

    def note_nothing(self, dispatcher: object, unemployed: set[object]) -> None:
        if not self.busy and time.monotonic() >= self._deadline:
            unemployed.add(dispatcher)
            self.is_over |= len(self.unemployed) == self._dispatchers


class Dispatcher:
    def __init__(
        self,
        parent: Session,
        leases: Leases,
        idleness: Idleness,
        handle: Callable[[Claim], Awaitable[bool]],
        **terms: object,
    ) -> None:
        """`terms` are those of `effect.claim`. `handle` says whether it has finished the work."""
        self._session = parent.child()
        self._leases = leases
        self._idleness = idleness
        self._handle = handle
        self._terms: Fields = {
            "domain": parent.domain,
            "lease_ms": milliseconds(leases.seconds),
            "tied": True,
            **terms,
        }
        self._asked: Reply | None = None
        self._running: dict[Claim, Task[None]] = {}
        self._ended: deque[tuple[Claim, bool | BaseException]] = deque()
        self._changed = Completion()

    async def run(self, concurrency: int, most: float = math.inf, *, in_place: bool = False) -> int:
        """Returns how many it has finished. After an error it claims no more, and raises that once the rest has ended."""
        idleness, done, failure = self._idleness, 0, None
        while True:
            changed = self._changed = Completion()
            while self._ended:
                claim, outcome = self._ended.popleft()
                self._running.pop(claim, None)
                failure = failure or (outcome if isinstance(outcome, BaseException) else None)
                done += outcome is True
            is_over = failure or idleness.is_over or _handoff.is_asked
            room = 0 if is_over else min(concurrency, most - done) - len(self._running)
            if room > 0:
                unemployed = idleness.unemployed
                claims = await self._claim(min(math.ceil(room), PAGE_ITEMS), idleness.poll_seconds(self))
                idleness.busy.update(claims)
                self._leases.claims.update(claims)
                for claim in claims:
                    if in_place:
                        await self._work(claim)
                    else:
                        self._running[claim] = self._session.runtime.spawn(self._work(claim))
                idleness.note_nothing(self, unemployed)
            elif self._running:
                await self._session.runtime.wait_for(changed)
            elif failure:
                raise failure
            else:
                return done

    async def _work(self, claim: Claim) -> None:
        try:
            self._ended.append((claim, await self._handle(claim)))
        except BaseException as error:  # noqa: BLE001 (`run` raises it)
            self._ended.append((claim, error))
        self._leases.claims.discard(claim)
        self._idleness.restart()
        self._idleness.busy.discard(claim)
        self._changed.set()

    async def close(self, *, counts: bool) -> None:
        """Gives back what is being worked on, and what the daemon granted just as the wait for it was interrupted."""
        try:
            running = self._running.copy()
            for task in running.values():
                task.cancel()
            await hand_back(self._session, list(running), "unknown", counts=counts)
            if (asked := self._asked) is not None and asked.link.failure is None:
                # The daemon answers this after any claim that it has granted by now.
                params = {"domain": self._session.domain, "status": "unknown", "limit": 1}
                await asked.link.wait(asked, asked.link.send("effect.list", params), HAND_BACK_SECONDS)
                for claim in self._take():
                    outcome = "unknown" if claim.granted["action"] == "query" else "retry"
                    await hand_back(self._session, [claim], outcome, counts=False)
        finally:
            self._session.close()

    async def _claim(self, count: int, seconds: float) -> list[Claim]:
        backoff, params = (
            Backoff(self._session),
            {
                **self._terms,
                "max": count,
                "wait_ms": milliseconds(seconds),
                "background": bool(self._idleness.busy),
            },
        )
        while True:
            try:
                asked = self._asked = self._session.link().send("effect.claim", params)
                await asked.get()
                return self._take()
            except Unavailable as error:
                await backoff.after_outage(error)

    def _take(self) -> list[Claim]:
        asked, self._asked = self._asked, None
        return [Claim(granted) for granted in (asked.result.get("effects", ()) if asked is not None else ())]
