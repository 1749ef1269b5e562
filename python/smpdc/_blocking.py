"""The blocking classes: each runs the coroutines of its asyncio namesake to their end."""

import functools
import inspect
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from . import _checkpoints, _domain
from ._chains import stream as _stream
from ._chains.chain import BACKLOG, DEPTH, Event
from ._commits import across
from ._commits import branch as _branch
from ._commits.calls import check_function
from ._commits.role import Role
from ._domain import Durability, Isolation
from ._errors import Error
from ._queues import queue as _queue
from ._results import CommitKey, Committed, Earlier, End, Entry, Invariant, Job, Receipt, Tentative
from ._runs import control
from ._runs import run as _run
from ._runs.run import Workflow
from ._transport.threads import Threads, run

T = TypeVar("T")
Core = TypeVar("Core")
Core_co = TypeVar("Core_co", covariant=True)
First = TypeVar("First")
P = ParamSpec("P")


class _Facade(Generic[Core_co]):
    def __init__(self, core: Core_co) -> None:
        self._core = core

    def __init_subclass__(cls, core: type) -> None:
        """Each docstring is written once, on the asyncio class."""
        cls.__doc__ = core.__doc__
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and member.__doc__ is None and hasattr(core, name):
                member.__doc__ = getattr(core, name).__doc__


def _blocks(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Facade[Core], P], T]:
    @functools.wraps(method)
    def blocking(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self._core, *args, **kwargs))

    return blocking


def _same(method: Callable[Concatenate[Core, P], T]) -> Callable[Concatenate[_Facade[Core], P], T]:
    @functools.wraps(method)
    def same(self: _Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._core, *args, **kwargs)

    return same


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = run(items.__anext__())
            except StopAsyncIteration:
                return
            yield item
    finally:
        run(items.aclose())


def _adapt(body: Callable[[First, "Branch"], T]) -> Callable[[First, _branch.Branch], T]:
    check_function(body, may_be_async=False)
    return lambda first, branch: body(first, Branch(branch))


class Branch(_Facade[_branch.Branch], core=_branch.Branch):
    get = _blocks(_branch.Branch.get)
    get_many = _blocks(_branch.Branch.get_many)
    scan = _blocks(_branch.Branch.scan)
    put = _same(_branch.Branch.put)
    delete = _same(_branch.Branch.delete)
    add = _same(_branch.Branch.add)
    effect = _same(_branch.Branch.effect)
    emit = _same(_branch.Branch.emit)
    prepare = _blocks(_branch.Branch.prepare)
    commit = _blocks(_branch.Branch.commit)
    abort = _same(_branch.Branch.abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


class Stream(_Facade[_stream.Stream], core=_stream.Stream):
    finish = _blocks(_stream.Stream.finish)
    dead_letters = _blocks(_stream.Stream.dead_letters)
    resolve = _blocks(_stream.Stream.resolve)

    def __iter__(self) -> Iterator[Event[Any]]:
        """Looks on, from the oldest item that is not taken until the stream is finished."""
        return _iterate(self._core._events())

    def process(
        self,
        body: Callable[[Any, Branch], T],
        *,
        depth: int = DEPTH,
        backlog: int | None = BACKLOG,
        on: Callable[[Event[T]], object] | None = None,
        set_aside: bool = False,
    ) -> int:
        return run(self._core.process(_adapt(body), depth=depth, backlog=backlog, on=on, set_aside=set_aside))


class Queue(_Facade[_queue.Queue], core=_queue.Queue):
    put = _blocks(_queue.Queue.put)
    status = _blocks(_queue.Queue.status)
    result = _blocks(_queue.Queue.result)
    cancel = _blocks(_queue.Queue.cancel)
    limit = _blocks(_queue.Queue.limit)
    schedule = _blocks(_queue.Queue.schedule)
    unschedule = _blocks(_queue.Queue.unschedule)
    dead_letters = _blocks(_queue.Queue.dead_letters)
    stuck = _blocks(_queue.Queue.stuck)
    resolve = _blocks(_queue.Queue.resolve)

    def work(
        self,
        body: Callable[[Job, Branch], object],
        *,
        then: Callable[[Any, Branch], object] | None = None,
        jobs: int | None = None,
        idle: float | None = None,
        lease: float = 30.0,
        attempts: int = 5,
        concurrency: int = 1,
        backoff: float | None = None,
        timeout: float | None = None,
        type: Any = None,
    ) -> int:
        follow = None if then is None else _adapt(then)
        return run(
            self._core.work(
                _adapt(body),
                then=follow,
                jobs=jobs,
                idle=idle,
                lease=lease,
                attempts=attempts,
                concurrency=concurrency,
                backoff=backoff,
                timeout=timeout,
                type=type,
            )
        )


class Checkpoints(_Facade[_checkpoints.Checkpoints], core=_checkpoints.Checkpoints):
    restore = _blocks(_checkpoints.Checkpoints.restore)
    save = _blocks(_checkpoints.Checkpoints.save)
    wait = _blocks(_checkpoints.Checkpoints.wait)
    steps = _blocks(_checkpoints.Checkpoints.steps)
    load = _blocks(_checkpoints.Checkpoints.load)
    blob = _blocks(_checkpoints.Checkpoints.blob)
    metrics = _blocks(_checkpoints.Checkpoints.metrics)
    best = _blocks(_checkpoints.Checkpoints.best)
    delete = _blocks(_checkpoints.Checkpoints.delete)
    roll_back = _blocks(_checkpoints.Checkpoints.roll_back)

    @property
    def failures(self) -> list[Error]:
        """Those that `on_failure="continue"` has passed over."""
        return self._core.failures


class Handle(_Facade[control.Handle], core=control.Handle):
    status = _blocks(control.Handle.status)
    result = _blocks(control.Handle.result)
    cancel = _blocks(control.Handle.cancel)
    retry = _blocks(control.Handle.retry)
    delete = _blocks(control.Handle.delete)

    @property
    def id(self) -> str:
        return self._core.id

    def __repr__(self) -> str:
        return repr(self._core)


class Child(_Facade[_run.Child[Any]], core=_run.Child):
    result = _blocks(_run.Child[Any].result)

    @property
    def id(self) -> str:
        return self._core.id


class Run(_Facade[_run.Run], core=_run.Run):
    step = _blocks(_run.Run.step)
    map = _blocks(_run.Run.map)
    sleep = _blocks(_run.Run.sleep)
    wait = _blocks(_run.Run.wait)

    @property
    def id(self) -> str:
        return self._core.id

    def transact(self, body: Callable[[Branch], T]) -> T:
        check_function(body, may_be_async=False)
        result: T = run(self._core._transact(body, lambda branch: body(Branch(branch))))
        return result

    def start(self, workflow: Workflow[Any], /, *args: Any, id: str | None = None, **kwargs: Any) -> Child:
        return Child(run(self._core.start(workflow, *args, id=id, **kwargs)))


class Domain(_Facade[_domain.Domain], core=_domain.Domain):
    close = _blocks(_domain.Domain.close)
    get = _blocks(_domain.Domain.get)
    entries = _blocks(_domain.Domain.entries)
    scan = _blocks(_domain.Domain.scan)
    keys = _blocks(_domain.Domain.keys)
    delete_prefix = _blocks(_domain.Domain.delete_prefix)
    run = _blocks(_domain.Domain.run)
    runs = _blocks(_domain.Domain.runs)
    serve = _blocks(_domain.Domain.serve)
    signal = _blocks(_domain.Domain.signal)
    cancel = _blocks(_domain.Domain.cancel)
    commit = _blocks(_domain.Domain.commit)
    part = _same(_domain.Domain.part)
    race = _blocks(_domain.Domain.race)
    agree = _blocks(_domain.Domain.agree)
    query = _blocks(_domain.Domain.query)
    abort = _blocks(_domain.Domain.abort)
    retire = _blocks(_domain.Domain.retire)
    buffer = _blocks(_domain.Domain.buffer)
    store = _blocks(_domain.Domain.store)
    load = _blocks(_domain.Domain.load)
    pin = _blocks(_domain.Domain.pin)
    unpin = _blocks(_domain.Domain.unpin)
    progress = _blocks(_domain.Domain.progress)
    report = _blocks(_domain.Domain.report)
    release = _blocks(_domain.Domain.release)
    grant = _blocks(_domain.Domain.grant)
    leader = _blocks(_domain.Domain.leader)
    destroy = _blocks(_domain.Domain.destroy)
    call = _blocks(_domain.Domain.call)

    def __init__(self, core: _domain.Domain) -> None:
        super().__init__(core)
        core._wrap = Run
        self.workflow = core.workflow

    @property
    def name(self) -> str:
        return self._core.name

    def __repr__(self) -> str:
        return repr(self._core)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def watch(
        self, prefix: str, *, after: int | None = None, background: bool = False
    ) -> Generator[Entry, None, None]:
        return _iterate(self._core.watch(prefix, after=after, background=background))

    def transact(self, key: str | CommitKey | None, body: Callable[[Branch], T]) -> Committed[T] | Earlier:
        check_function(body, may_be_async=False)
        return run(self._core.transact(key, lambda branch: body(Branch(branch))))

    def speculate(
        self,
        name: str,
        step: Callable[[int, Branch], T | End],
        *,
        steps: int | None = None,
        depth: int = DEPTH,
        backlog: int | None = BACKLOG,
        check: Callable[[Tentative[T]], bool] | None = None,
        on: Callable[[Event[T]], object] | None = None,
    ) -> int:
        return run(
            self._core.speculate(
                name, _adapt(step), steps=steps, depth=depth, backlog=backlog, check=check, on=on
            )
        )

    def start(
        self, workflow: Workflow[Any] | str, /, *args: Any, id: str | None = None, **kwargs: Any
    ) -> Handle:
        return Handle(run(self._core.start(workflow, *args, id=id, **kwargs)))

    def handle(self, id: str) -> Handle:
        return Handle(self._core.handle(id))

    def branch(self, *parents: str) -> Branch:
        return Branch(self._core.branch(*parents))

    def stream(self, name: str, *, tentative: bool = False) -> Stream:
        return Stream(self._core.stream(name, tentative=tentative))

    def queue(self, name: str) -> Queue:
        return Queue(self._core.queue(name))

    def checkpoints(self, name: str = "main", **options: Unpack[_checkpoints.Options]) -> Checkpoints:
        return Checkpoints(self._core.checkpoints(name, **options))

    @contextmanager
    def lead(
        self, role: str, *, ttl: float = 30.0, timeout: float | None = None, takeover: bool = False
    ) -> Iterator[Role]:
        leading = self._core.lead(role, ttl=ttl, timeout=timeout, takeover=takeover)
        held = run(leading.__aenter__())
        try:
            yield held
        except BaseException as error:
            run(leading.__aexit__(type(error), error, error.__traceback__))
            raise
        run(leading.__aexit__(None, None, None))


def commit_across(key: str | CommitKey, *parts: across.Part) -> dict[str, Receipt]:
    return run(across.commit_across(key, *parts))


commit_across.__doc__ = across.commit_across.__doc__


def open(
    name: str,
    *,
    data: str | os.PathLike[str] | None = None,
    socket: str | os.PathLike[str] | None = None,
    create: bool = True,
    durability: Durability | None = None,
    isolation: Isolation | None = None,
    single_owner: bool | None = None,
    invariants: Iterable[Invariant] | None = None,
    wait: float = 0.0,
    patience: float = 30.0,
    attempts: int = 100,
) -> Domain:
    """Opens a domain, and creates it if need be. Settings that are stated must match those that it has.

    `data` is a folder for the store. Its daemon is started whenever it does not run, and stops when nobody uses it.
    `socket` names a daemon that runs already. With neither, `SMPDC_DATA` or `SMPDC_SOCKET` does, and else it is
    this user's daemon or the system's.

    It waits `wait` seconds for a daemon now, and `patience` seconds whenever that is lost or frozen. A transaction
    or a step runs at most `attempts` times. The handle is safe across threads and `fork`.
    """
    opening = _domain.Domain._open(
        Threads(),
        name,
        data=data,
        socket=socket,
        create=create,
        wait=wait,
        patience=patience,
        attempts=attempts,
        invariants=invariants,
        durability=durability,
        isolation=isolation,
        single_owner=single_owner,
    )
    return Domain(run(opening))
