"""Running a step's function, and where in a run a call stands."""

import contextvars
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _handoff
from .._commits.branch import Branch
from .._commits.calls import TimedOut, call, call_beside, cancellations, current_task, is_own_failure
from .._commits.transact import transact
from .._errors import BadState, Invalid, is_trouble
from .._results import Committed, Earlier
from .._transport.link import Fields
from .._values import check_positive, check_seconds
from .journal import Journal, Lost, Troubled
from .outcomes import raised, returned
from .records import now_ms, record_writes, store_large
from .signatures import digest

_BACKOFF_SECONDS_MAX = 60.0


@dataclass(eq=False)
class Lane:
    """The calls of one task, which come in the same order on every replay."""

    journal: Journal
    prefix: str
    task: Any
    calls: int = 0
    lanes: int = 0
    # The steps whose errors it has been given since its last call. A retry of the run runs them again.
    raised: list[str] = field(default_factory=list)


# In a workflow's function it is the lane, and inside a step the run and the step's position.
place: contextvars.ContextVar[Lane | tuple[Journal, str] | None] = contextvars.ContextVar(
    "smpdc_place", default=None
)


def idempotency_key() -> str:
    """Inside a step: text that is the same on every attempt at it, and another for every other step."""
    step = place.get()
    if not isinstance(step, tuple):
        raise BadState("only a step's function has an idempotency key")
    return digest(step[0].head["seed"], step[1])


@dataclass(slots=True)
class Options:
    retries: int
    backoff: float
    timeout: float | None
    pure: bool
    at_most_once: bool

    def __post_init__(self) -> None:
        if self.timeout is not None or self.retries:
            check_positive(timeout=self.timeout)
            check_seconds(timeout=self.timeout, backoff=self.backoff)
        if self.retries < 0:
            raise Invalid(f"retries must be 0 or more, not {self.retries!r}")
        if self.at_most_once and (self.retries or self.pure):
            raise Invalid("a step that runs at_most_once cannot have retries, or be pure")


def _timed(
    journal: Journal, at: str, called: Fields, began_ms: int, attempts: int, outcome: Fields
) -> Fields:
    times = {"time_ms": began_ms, "duration_ms": max(0, now_ms() - began_ms), "attempts": attempts}
    return journal.turns.stamp(at, called | times | outcome)


async def perform(
    journal: Journal, at: str, called: Fields, function: Callable[[], object], options: Options
) -> tuple[Fields, BaseException | None]:
    """Returns the step's record, and the exception that it stands for."""
    if options.pure or not _handoff.IS_SUPERVISED:
        return await _perform(journal, at, called, function, options)
    async with _handoff.work(journal.session.runtime):
        return await _perform(journal, at, called, function, options)


async def _perform(
    journal: Journal, at: str, called: Fields, function: Callable[[], object], options: Options
) -> tuple[Fields, BaseException | None]:
    runtime, began_ms, cancelled = journal.session.runtime, now_ms(), cancellations()
    if options.at_most_once:
        journal.note(at, {**called, "status": "started", "time_ms": began_ms})
    if not options.pure:
        await journal.flush()
    for attempt in itertools.count(1):
        outside, has_returned, cause = place.set((journal, at)), False, None
        try:
            # In a task that runs beside others, a plain function must not hold up the event loop.
            is_direct = options.timeout is None and (not runtime.suspends or current_task() is journal.task)
            value = await (call(function) if is_direct else call_beside(runtime, options.timeout, function))
            has_returned = True
            outcome = returned(value)
            break
        except BaseException as error:
            if not is_own_failure(error, cancelled):
                raise
            if options.at_most_once and (has_returned or isinstance(error, TimedOut)):
                raise journal.doubt(at, called, f"of this: {error}") from None
            if has_returned or attempt > options.retries:
                outcome, cause = raised(error), error
                break
        finally:
            place.reset(outside)
        await runtime.sleep(
            min(options.backoff * 2 ** min(attempt - 1, 32), max(options.backoff, _BACKOFF_SECONDS_MAX))
        )
        await journal.check_owner()
    journal.note(at, record := _timed(journal, at, called, began_ms, attempt, outcome))
    if not options.pure or journal.is_overdue():
        await journal.flush()
    return record, cause


async def perform_transaction(
    journal: Journal, at: str, called: Fields, body: Callable[[Branch], object]
) -> tuple[Fields, BaseException | None]:
    """As `perform`. The step's record is one of the transaction's writes."""
    session, key, began_ms, attempts = journal.session, journal.step_key(at), now_ms(), itertools.count(1)

    async def recorded(branch: Branch) -> Any:
        # Under a weaker isolation these reads are not validated, but two writes of the record still conflict.
        if await branch._read([journal.owner_key, key]) != [journal.claim.id, None]:
            raise journal.halt(Lost())
        record = _timed(journal, at, called, began_ms, next(attempts), returned(await call(body, branch)))
        writes = await store_large(session, record_writes(journal.id, key, record))
        branch._writes |= {write["key"]: write for write in writes}
        return record

    await journal.flush()
    outside = place.set((journal, at))
    try:
        done: Committed[Fields] | Earlier = await transact(
            session, journal.fence, None, recorded, is_programs=True
        )
    except Exception as error:  # noqa: BLE001 (the workflow gets it from the record)
        if is_trouble(error):
            raise journal.halt(Troubled(error)) from None
        journal.note(at, record := _timed(journal, at, called, began_ms, 1, raised(error)))
        await journal.flush()
        return record, error
    finally:
        place.reset(outside)
    if isinstance(done, Earlier):
        raise journal.halt(Lost())  # Only a replay can tell what was committed.
    return done.value, None
