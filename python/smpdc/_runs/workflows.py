"""A domain's calls for workflows."""

import functools
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, overload

from .. import _handoff
from .._commits.calls import check_function
from .._errors import Conflict, Denied, Invalid, NotCommitted, NotFound
from .._queues.claims import Claim, Leases
from .._queues.dispatch import Dispatcher, Idleness
from .._transport.link import Completion, Fields
from .._transport.session import POLL_MS, Session
from .._values import SECONDS_MAX, check_name, check_positive, milliseconds
from . import control
from .batches import Batcher
from .control import KEEP_SECONDS, Handle
from .execution import Execution
from .expiry import sweep
from .records import HEADS_PREFIX, TARGET_PREFIX, Change, check_id, head_of
from .run import Run, Workflow

T = TypeVar("T")
logger = logging.getLogger("smpdc")

_LEASE_SECONDS = 30.0
# How long a new run is kept for the `run` that has started it, before anybody in `serve` may take it.
_HEAD_START_SECONDS = 1.0
_SWEEP_SECONDS = 1.0
_KEEP_SECONDS_MAX = 100 * SECONDS_MAX


class Workflows:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._workflows: dict[str, Workflow[Any]] = {}
        self._wrap: Callable[[Run], object] = lambda run: run
        # A fork has neither its parent's threads nor its claims.
        self._by_process: dict[int, tuple[Leases, Batcher]] = {}
        self._next_sweep = 0.0

    def _fence(self) -> str | None:
        raise NotImplementedError

    @overload
    def workflow(
        self, function: Callable[..., T], /, *, name: str | None = ..., keep: float = ...
    ) -> Workflow[T]: ...

    @overload
    def workflow(
        self, /, *, name: str | None = ..., keep: float = ...
    ) -> Callable[[Callable[..., T]], Workflow[T]]: ...

    def workflow(
        self, function: Any = None, /, *, name: str | None = None, keep: float = KEEP_SECONDS
    ) -> Any:
        """Registers `function(run, …)` under its own name or another. Its finished runs are kept for `keep` seconds."""
        if function is None:
            return functools.partial(self.workflow, name=name, keep=keep)
        check_function(function, may_be_async=self._session.runtime.suspends)
        if not 0 <= keep <= _KEEP_SECONDS_MAX:
            raise Invalid(f"keep must be from 0 seconds to 100 years, not {keep!r}")
        name = _check_workflow(getattr(function, "__name__", "") if name is None else name)
        registered = self._workflows[name] = Workflow(function, name, keep)
        _handoff.listen()
        return registered

    def _find(self, workflow: Workflow[T] | str) -> Workflow[T]:
        found = self._workflows.get(workflow) if isinstance(workflow, str) else workflow
        if not isinstance(found, Workflow):
            raise TypeError(f"{workflow!r} is no workflow; put @d.workflow before its definition")
        check_function(found.function, may_be_async=self._session.runtime.suspends)
        return found

    def _shared(self) -> tuple[Leases, Batcher]:
        session = self._session
        return self._by_process.setdefault(os.getpid(), (Leases(session, _LEASE_SECONDS), Batcher(session)))

    async def _start(self, name: str, keep: float, id: str | None, args: Any, kwargs: Any, due: float) -> str:
        id = os.urandom(12).hex() if id is None else check_id("a run's id", id)
        given = control.pack_input(args, kwargs)
        await self._sweep(2)
        await control.start(self._session, self._fence(), id, name, keep, given, due)
        return id

    async def start(
        self, workflow: Workflow[Any] | str, /, *args: Any, id: str | None = None, **kwargs: Any
    ) -> Handle:
        """Starts a run for whichever process is in `serve`, unless one has this `id`. A workflow's name will do."""
        if isinstance(workflow, str):
            name, keep = _check_workflow(workflow), KEEP_SECONDS
        else:
            name, keep = (
                (workflow if isinstance(workflow, Workflow) else self._find(workflow)).name,
                workflow.keep,
            )
        return self.handle(await self._start(name, keep, id, args, kwargs, 0))

    async def run(
        self, workflow: Workflow[Any] | str, /, *args: Any, id: str | None = None, **kwargs: Any
    ) -> Any:
        """Runs a workflow here and returns its result. The same `id` resumes that run, or returns its result.

        While another process has the run, it waits.
        """
        found = self._find(workflow)
        id = await self._start(found.name, found.keep, id, args, kwargs, _HEAD_START_SECONDS)
        outcome, cause = await self._drive(found, id)
        if isinstance(cause, Exception):
            raise cause
        return control.result_of(id, outcome)

    async def _drive(self, workflow: Workflow[Any], id: str) -> tuple[Fields, BaseException | None]:
        """The outcome, and what the function has raised if that was here."""
        session, fence, ended_job = self._session, self._fence(), 0
        leases, batcher = self._shared()
        while True:
            _, head, outcome = await control.look(session, id)
            if outcome is not None:
                return outcome, None
            if head["job"] in (0, ended_job):
                await self._requeue(id, head["job"])
                continue
            try:
                terms = {
                    "index": head["job"],
                    "tied": True,
                    "lease_ms": milliseconds(leases.seconds),
                    "wait_ms": POLL_MS,
                }
                granted = await session.ask("effect.claim", target=TARGET_PREFIX + workflow.name, **terms)
            except NotFound:
                ended_job = head["job"]
                continue
            for claim in map(Claim, granted["effects"]):
                execution = Execution(session, batcher, fence, workflow, claim, self._wrap, self._drive)
                with leases.in_use():
                    leases.claims.add(claim)
                    try:
                        outcome = await execution.run()
                    finally:
                        leases.claims.discard(claim)
                if outcome is not None and outcome["status"] == "stuck":
                    raise control.stuck(id, outcome["detail"])
                if outcome is not None:
                    return outcome, execution.error

    async def _requeue(self, id: str, job: int) -> None:
        """For a run that has no job: it is stuck, or waits with no timeout."""
        change = Change(self._session, self._fence())
        head = await change.head(id)
        if head is not None and head["job"] == job and head["expires_ms"] is None:
            change.set_status(head, "pending", due=_HEAD_START_SECONDS, redo=[])
            with suppress(Conflict):
                await change.commit()

    async def serve(
        self,
        *workflows: Workflow[Any],
        idle: float | None = None,
        concurrency: int = 100,
        lease: float = _LEASE_SECONDS,
    ) -> int:
        """Works on the runs of these workflows, or of all that are registered, and returns how many it has finished.

        It has up to `concurrency` of each at once, and returns after `idle` seconds with none. Another worker takes
        over at once if this one dies, or after `lease` seconds if it freezes.
        """
        check_positive(concurrency=concurrency, lease=lease)
        served = [self._find(workflow) for workflow in workflows or self._workflows.values()]
        if not served:
            raise Invalid("there is nothing to serve; put @d.workflow before a function first")
        session, ended = self._session, Completion()
        leases, idleness = Leases(session, lease), Idleness(idle, len(served))

        async def dispatch(dispatcher: Dispatcher) -> int:
            try:
                return await dispatcher.run(concurrency)
            finally:
                idleness.is_over = True
                ended.set()

        with leases.in_use():
            dispatchers = [
                Dispatcher(
                    session,
                    leases,
                    idleness,
                    functools.partial(self._serve_one, it),
                    target=TARGET_PREFIX + it.name,
                )
                for it in served
            ]
            tasks = [session.runtime.spawn(dispatch(dispatcher)) for dispatcher in dispatchers]
            try:
                while not await session.runtime.wait_for(
                    ended, 0 if await self._sweep(100) else _SWEEP_SECONDS
                ):
                    pass
                return sum([await task.join() for task in tasks])
            finally:
                idleness.is_over = True
                for task, dispatcher in zip(tasks, dispatchers, strict=True):
                    task.cancel()
                    await dispatcher.close(counts=False)

    async def _serve_one(self, workflow: Workflow[Any], claim: Claim) -> bool:
        execution = Execution(
            self._session, self._shared()[1], self._fence(), workflow, claim, self._wrap, None
        )
        outcome = await execution.run()
        if outcome is not None and outcome["status"] == "failed":
            logger.error("run %r has failed", claim.granted["payload"], exc_info=execution.error)
        return outcome is not None and outcome["status"] != "stuck"

    async def _sweep(self, most: int) -> bool:
        """Says whether more is due. Whatever keeps it from that is for the caller's own commit to report."""
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            with suppress(Denied, NotCommitted):
                if await sweep(self._session, self._fence(), most):
                    self._next_sweep = 0.0
        return self._next_sweep == 0.0

    def handle(self, id: str) -> Handle:
        """Of a run that has been started."""
        return Handle(self._session, self._fence(), id)

    async def runs(self, status: control.Status | None = None) -> list[str]:
        """The ids of the runs that are kept, or of those with one status, oldest first."""
        _, entries = await self._session.snapshot(HEADS_PREFIX)
        heads = sorted(filter(None, map(head_of, entries)), key=lambda head: head["created_ms"])
        return [head["id"] for head in heads if status in (None, head["status"])]

    async def signal(self, id: str, name: str, value: object = None, *, key: str | None = None) -> bool:
        """Gives a value to the run's next `wait` for `name`, once for this `key`. False if the run is done or cancelled."""
        return await control.signal(self._session, self._fence(), id, name, value, key)

    async def cancel(self, id: str) -> bool:
        """Stops a run and the runs that it has started. False if it has finished already."""
        return await self.handle(id).cancel()


def _check_workflow(name: str) -> str:
    check_name("a workflow's name, which `name=` sets,", name)
    return check_name("a workflow's target", TARGET_PREFIX + name).removeprefix(TARGET_PREFIX)
