"""Numbered steps that run ahead of their commits."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

from ._branch import Branch
from ._errors import Conflict, Error, Expired, Invalid, KeyUsed, LimitExceeded, from_decision
from ._items import Items
from ._link import Reply, Task, resolve
from ._results import CommitKey, Committed, End, Receipt, Tentative, Withdrawn
from ._session import Backoff, Session
from ._values import check_positive, key_fields

T = TypeVar("T")
Event: TypeAlias = Tentative[T] | Committed[T] | Withdrawn

DEPTH = 256
BACKLOG = 10_000
# Part of every step's commit key, as in the Rust client.
_EPOCH_STEPS = 4096


class Starved(Exception):
    """The step's input has not been produced yet."""


class Feed(Protocol):
    """Where a chain's input comes from."""

    is_tentative: bool

    def parents(self, step: int) -> list[str]:
        """The uncommitted branch that has the step's input, if there is one."""

    async def wait(self, step: int, or_until: Reply | None) -> None: ...


@dataclass(slots=True)
class _Flight(Generic[T]):
    """A step that has run. It waits for the reply to its commit, or for a task that checks it first."""

    branch: Branch
    value: T
    key: CommitKey
    pending: Reply | Task[Receipt]

    def is_done(self) -> bool:
        return self.pending.done if isinstance(self.pending, Reply) else self.pending.done()

    async def receipt(self) -> Receipt:
        if isinstance(self.pending, Reply):
            return await self.branch._decision(self.key, self.pending)
        return await self.pending.join()

    def drop(self) -> None:
        self.branch.abort()
        if not isinstance(self.pending, Reply):
            self.pending.cancel()


@dataclass
class Chain(Generic[T]):
    session: Session
    fence: str | None
    name: str
    body: Callable[[int, Branch], Awaitable[T | End] | T | End]
    depth: int
    backlog: int | None
    on: Callable[[Event[T]], object] | None
    steps: int | None = None
    check: Callable[[Tentative[T]], Awaitable[bool] | bool] | None = None
    feed: Feed | None = None

    def __post_init__(self) -> None:
        check_positive(depth=self.depth, backlog=self.backlog)
        if not self.name or self.name.startswith("."):
            raise Invalid(f"a chain's name must not be empty or start with a dot, as {self.name!r} does")
        # The first step that is not known to be committed. The flights are it and its successors.
        self._first = 0
        self._flights: deque[_Flight[T]] = deque()
        # Settles near the number of steps between invalidations, which bounds the work that one wastes.
        self._window = self.depth
        self._backoff = Backoff(self.session)
        self._must_read_durable = False
        self._retired_epochs = 0
        self._stream_limits: dict[str, int] = {}

    async def run(self) -> int:
        try:
            await self._resume()
            while True:
                flights = self._flights
                while flights and (len(flights) >= self._window or flights[0].is_done()):
                    await self._settle_first()
                step = self._first + len(flights)
                is_past_end = self.steps is not None and step >= self.steps
                if await (self._drain() if is_past_end else self._run_step(step)):
                    return self._first
        finally:
            self._drop_flights()

    def _key(self, step: int) -> CommitKey:
        return CommitKey(str(step), namespace=self.name, epoch=step // _EPOCH_STEPS)

    async def _is_committed(self, step: int) -> bool:
        found = await self.session.ask("commit.query", **key_fields(self._key(step)))
        if found["status"] == "aborted":
            raise from_decision(self._key(step), found)
        return bool(found["status"] != "absent")

    async def _resume(self) -> bool:
        """Skips what other runs have committed, and says if there was any. Steps commit in order, so it bisects."""
        low, stride = self._first, 1
        while await self._is_committed(low + stride - 1):
            low, stride = low + stride, 2 * stride
            if low >= 2**62:
                raise Expired(f"every epoch of chain {self.name!r} is retired; use another name")
        high = low + stride - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if await self._is_committed(middle) else (low, middle)
        has_moved, self._first = low > self._first, low
        return has_moved

    async def _run_step(self, step: int) -> bool:
        """Says whether the chain has ended."""
        is_tentative = not self._must_read_durable and (self.feed is None or self.feed.is_tentative)
        self._must_read_durable = False
        parents = [self._flights[-1].branch._id] if self._flights else []
        if self.feed is not None and is_tentative:
            parents += self.feed.parents(step)
        branch = Branch(self.session, self.fence, parents, is_tentative)
        try:
            value: T | End = await resolve(self.body(step, branch))
            flight = None if isinstance(value, End) else await self._launch(step, branch, value)
        except Exception as error:  # noqa: BLE001 (raised later, if it counts)
            branch.abort()
            return await self._stop_at(step, branch, error)
        except BaseException:
            branch.abort()
            raise
        if flight is None:
            branch.abort()
            lost = Invalid(f"step {step} wrote and returned END, which commits nothing; end at the next step")
            return await self._stop_at(step, branch, lost if branch._has_payload() else None)
        self._flights.append(flight)
        if self.on is not None:
            await resolve(self.on(Tentative(flight.value, step)))
        for stream, length in branch._stream_lengths.items():
            await self._wait_for_room(stream, length)
        return False

    async def _launch(self, step: int, branch: Branch, value: T) -> _Flight[T]:
        key = self._key(step)
        if (check := self.check) is None:
            return _Flight(branch, value, key, await branch._send_commit(key))

        async def check_and_commit() -> Receipt:
            if not await resolve(check(Tentative(value, step))):
                raise Conflict(f"`check` keeps refusing step {step} of chain {self.name!r}")
            return await branch.commit(key)

        await branch.prepare()
        return _Flight(branch, value, key, self.session.runtime.spawn(check_and_commit()))

    async def _stop_at(self, step: int, branch: Branch, error: Exception | None) -> bool:
        """For a step that sent no commit. Its end or its error counts only if all that it saw was durable."""
        failure = branch._failure
        if isinstance(error, Starved) and self.feed is not None:
            oldest = self._flights[0].pending if self._flights else None
            await self.feed.wait(step, oldest if isinstance(oldest, Reply) else None)
            return False
        if failure is not None and self._flights:
            # An ancestor has failed, or the daemon's window is full. The steps in flight will tell.
            if isinstance(failure, LimitExceeded):
                self._window = max(1, len(self._flights) // 2)
            await self._drain()
        elif isinstance(failure, Conflict):
            await self._retry_first(failure)
        elif await self._drain() and not await self._resume():
            if branch._saw_tentative and failure is None:
                self._must_read_durable = True
            elif (cause := failure or error) is not None:
                raise cause
            else:
                return True
        return False

    async def _drain(self) -> bool:
        """Says whether every step in flight was committed."""
        while self._flights:
            if not await self._settle_first():
                return False
        return True

    async def _settle_first(self) -> bool:
        flight, step = self._flights[0], self._first
        try:
            done = await flight.receipt()
            if done.repeated:
                raise Conflict(f"another run of chain {self.name!r} committed step {step}")
        except (Conflict, KeyUsed, Expired) as error:
            self._drop_flights()
            self._window = max(1, self._window // 2)
            if self.on is not None:
                await resolve(self.on(Withdrawn(step)))
            await self._retry_first(error)
            return False
        self._flights.popleft()
        self._first += 1
        self._window = min(self._window + 1, self.depth)
        self._backoff.failures = 0
        if self.on is not None:
            await resolve(self.on(Committed(flight.value, done.index, step, done.sums, done.effect_keys)))
        # The epoch before this one stays, for a twin that has a step of it in doubt.
        if flight.key.epoch - 1 > self._retired_epochs:
            self._retired_epochs = flight.key.epoch - 1
            await self.session.retire_quietly(self.fence, self.name, self._retired_epochs - 1)
        return True

    async def _retry_first(self, cause: Error) -> None:
        if await self._resume():
            self._backoff.failures = 0
        else:
            await self._backoff.after_conflict(cause)

    def _drop_flights(self) -> None:
        while self._flights:
            self._flights.popleft().drop()

    async def _wait_for_room(self, stream: str, length: int) -> None:
        """A producer that is `backlog` items ahead of its consumer waits until it is half as many."""
        if self.backlog is None or length < self._stream_limits.get(stream, self.backlog):
            return
        if await self._drain():
            taken = length - self.backlog // 2
            await Items(stream).wait_until_taken(self.session, taken - 1)
            self._stream_limits[stream] = taken + self.backlog
