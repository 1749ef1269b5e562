"""One rank's view of a series of checkpoints."""

import logging
import math
import mmap
import operator
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from types import EllipsisType
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from .._errors import BadState, Error, Invalid, NotFound, StaleOwner
from .._flows import buffers
from .._flows.buffers import Mapped
from .._results import Blob
from .._transport.link import Fields
from .._transport.session import Session
from .._transport.threads import Threads, run
from .._values import check_positive, text
from . import ending, parallel
from .depot import collect
from .packing import write_whole
from .parts import GlobalGenerators, Parts
from .reading import Checkpoint, Snapshot, open_newest
from .remote import Remote
from .series import Series, series_prefix
from .staging import Layout
from .writer import Writer

T = TypeVar("T")
logger = logging.getLogger("smpdc")

# None keeps all, and `...` as many as the series was last told.
Keep = int | None | EllipsisType
# How long a part that `blob` has put together lasts, unless a commit names it.
_ASSEMBLED_MS = 60_000


class Options(TypedDict, total=False):
    """Of `Domain.checkpoints`."""

    keep: Keep
    keep_best: int
    metric: str
    mode: Literal["min", "max"]
    rank: int
    ranks: int
    per_rank: Literal["refuse", "reset"]
    on_failure: Literal["raise", "continue"]
    mirror: str | os.PathLike[str] | None
    mirror_options: Mapping[str, Any]


_CHOICES = {"mode": ("min", "max"), "per_rank": ("refuse", "reset"), "on_failure": ("raise", "continue")}


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


class Checkpoints:
    """One rank's view of a series of checkpoints."""

    def __init__(
        self, session: Session, fence: Callable[[], str | None], name: str, **options: Unpack[Options]
    ) -> None:
        for option, value in options.items():
            if option not in Options.__annotations__:
                raise TypeError(
                    f"checkpoints() has no option {option!r}, only {sorted(Options.__annotations__)}"
                )
            if value not in _CHOICES.get(option, (value,)):
                raise Invalid(f"{option} must be one of {_CHOICES[option]}, not {value!r}")
        keep, best = options.get("keep", ...), options.get("keep_best")
        check_positive(keep=None if keep is ... else keep, keep_best=best or None)
        self.failures: list[Error] = []
        """Those that `on_failure="continue"` has passed over."""
        self._session = session
        self._fence = fence
        self._prefix = series_prefix(name)
        self._options = options
        self._keep = None if keep is ... else 0 if keep is None else operator.index(keep)
        ranking = {"metric": options.get("metric", "loss"), "mode": options.get("mode", "min")}
        self._best = None if best is None else {"count": operator.index(best), **ranking}
        mirror = options.get("mirror")
        self._remote = None if mirror is None else Remote(mirror, name, options.get("mirror_options", {}))
        self._rank, self._ranks = self._place()
        self._writer: Writer | None = None
        self._parts: Parts | None = None
        self._is_restoring = False
        self._is_checked = False
        # The step that was restored, or last given to the writer, and when.
        self._last_step, self._last_time = -1, 0.0

    def _place(self) -> tuple[int, int]:
        group, options = _process_group(), self._options
        ranks = operator.index(options.get("ranks", group.get_world_size() if group else 1))
        rank = operator.index(options.get("rank", group.get_rank() if group and ranks > 1 else 0))
        check_positive(ranks=ranks)
        if not 0 <= rank < ranks:
            raise Invalid(f"rank must be from 0 to {ranks - 1}, not {rank}")
        return rank, ranks

    async def restore(
        self, /, model: object = None, optimizer: object = None, loader: object = None, **more: object
    ) -> int:
        """Loads the latest checkpoint into these objects, and returns the step after it, or 0 if there is none.

        They are what `save` saves from now on, with the global random generators unless `rng=None`. Whoever
        restored as this rank before can save no more, and neither can the other ranks of that run. With
        `step=N` it loads that checkpoint, and the next one replaces all that are later.
        """
        # Whatever is no number is a part of that name.
        step: Any = more.pop("step") if type(more.get("step", ...)) in (int, type(None)) else None
        parts = self._admit({"model": model, "optimizer": optimizer, "loader": loader, **more})
        try:
            self._is_restoring = True
            return await self._fill(parts, await self._join(parts.names, step))
        finally:
            self._is_restoring = False

    def _admit(self, things: dict[str, object]) -> Parts:
        parts = Parts({"rng": GlobalGenerators(things), **things})
        if not parts.names:
            raise Invalid("there is nothing to checkpoint")
        parts.admit()
        return parts

    async def _join(self, parts: list[str], step: int | None) -> Checkpoint | None:
        """A domain's handle has one writer for each series and rank, which it keeps until it is closed."""
        await self._outlast(self.wait)
        self._parts = None
        self._rank, self._ranks = self._place()
        place = (self._prefix, self._rank)
        if isinstance(earlier := self._session.background.get(place), Writer):
            await earlier.wait()
        ending.watch_this_process()
        writer = Writer(self._session, *place, self._ranks)
        try:
            writer.fence = self._fence()
            found = await writer.in_thread(writer.join_run(parts, step, self._remote))
        except BaseException:
            writer.close()
            raise
        self._writer = self._session.background[place] = writer
        if earlier is not None:
            earlier.close()
        return found

    async def _fill(self, parts: Parts, found: Checkpoint | None) -> int:
        writer = self._writer
        assert writer is not None
        if found is not None:
            with found.snapshot:
                may_reset = self._options.get("per_rank") == "reset"
                sources = parts.sources(found, self._rank, self._ranks, may_reset=may_reset)
                if new := [name for name in parts.names if name not in found.parts]:
                    logger.warning("checkpoint %d has no %s, so they start afresh", found.step, new)
                parts.load(sources)
        await writer.in_thread(writer.settle_in(self._keep, self._best))
        writer.prepare(parts.expected_layouts())
        if found is None:
            await writer.wait_until_prepared()
        self._last_step, self._last_time = -1 if found is None else found.step, time.monotonic()
        self._parts, self._is_checked = parts, False
        return self._last_step + 1

    async def save(
        self,
        step: int,
        *,
        every: int | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> bool:
        """Saves the state after `step`, if a multiple of `every` steps or some `seconds` have passed. Says whether it did.

        It returns once the state is copied, and stores it in the background. It first waits for the save before
        it, and raises whatever that one met. `metrics` are what `keep_best` goes by.
        """
        step, every = operator.index(step), None if every is None else operator.index(every)
        check_positive(every=every, seconds=seconds)
        if self._is_restoring:
            return False
        writer, parts = self._writer, self._parts
        if writer is None or parts is None:
            raise BadState("call restore(model, optimizer, loader) first: it says what to save")
        if writer.pid != os.getpid():
            raise BadState(f"only process {writer.pid}, which called restore, may save; this is a fork of it")
        if writer.is_closed:
            self._session.check_open()
            raise StaleOwner(f"rank {self._rank} was restored elsewhere; stop, or restore again")
        if step < self._last_step:
            raise Invalid(f"steps must rise: cannot save {step} after {self._last_step}")
        every = 1 if (every, seconds) == (None, None) or self._is_time(seconds) else every
        if not writer.is_storing:
            await self._outlast(self.wait)
        if every is not None and self._is_due(writer, step, every):
            return bool(await self._outlast(lambda: self._save(writer, parts, step, _numbers(metrics))))
        if step == self._last_step and metrics:
            await self._outlast(self.wait)
            await writer.in_thread(writer.add_metrics(step, _numbers(metrics)))
        elif not self._is_checked and step > self._last_step:
            # Optimizers and loaders show all of their state only after a step.
            parts.check()
            writer.prepare(parts.expected_layouts())
            self._is_checked = True
        return False

    async def _save(self, writer: Writer, parts: Parts, step: int, metrics: Fields) -> bool:
        copies, layouts = await self._copy(writer, parts)
        await self._outlast(self.wait)
        # Another task or a signal handler may have saved meanwhile.
        if not self._is_due(writer, step, 1):
            return False
        writer.fence = writer.fence or self._fence()
        writer.start(step, copies, layouts, metrics)
        self._last_step, self._last_time = max(step, self._last_step), time.monotonic()
        self._is_checked = True
        return True

    async def _outlast(self, work: Callable[[], Any]) -> Any:
        """Passes over a failure if it was asked to. A trainer that has been replaced must stop in any case."""
        try:
            return await work()
        except Error as failure:
            if self._options.get("on_failure") != "continue" or isinstance(failure, StaleOwner):
                raise
            logger.warning("training goes on without its last checkpoint: %s", str(failure))
            self.failures.append(failure.with_traceback(None))
            return None

    def _is_time(self, seconds: float | None) -> bool:
        """All ranks must save the same step, so they ask each other."""
        if seconds is None:
            return False
        is_time = time.monotonic() - self._last_time >= seconds
        if self._ranks == 1:
            return is_time
        if (group := _process_group()) is None or group.get_world_size() != self._ranks:
            raise Invalid("several ranks can save by `seconds` only if they are those of torch.distributed")
        votes = sys.modules["torch"].tensor(
            int(is_time), device="cuda" if group.get_backend() == "nccl" else "cpu"
        )
        group.all_reduce(votes)
        return bool(votes)

    async def wait(self, *, mirror: bool = False) -> None:
        """Returns once this rank's last save is durable, or with `mirror` once rank 0 has copied it there.

        Leaving `lead`, closing the domain and exiting wait for both.
        """
        if self._writer is not None:
            await (self._writer.finish() if mirror else self._writer.wait())

    async def steps(self) -> list[int]:
        """The steps of the checkpoints that every rank has saved, oldest first."""
        return sorted((await Series.read(self._session, self._prefix)).saved)

    async def metrics(self) -> dict[int, dict[str, float | None]]:
        """By step. One that was not finite is None."""
        return {
            step: it["metrics"]
            for step, it in sorted((await Series.read(self._session, self._prefix)).about.items())
        }

    async def best(self) -> int:
        """The step of the checkpoint with the best `metric`."""
        series = await Series.read(self._session, self._prefix)
        if "metric" in self._options or "mode" in self._options:
            series.best = {
                "metric": self._options.get("metric", "loss"),
                "mode": self._options.get("mode", "min"),
            }
        if not (ranking := series.ranking()):
            raise NotFound(
                f"no checkpoint was saved with the metric {(series.best or {}).get('metric', 'loss')!r}"
            )
        return ranking[0]

    async def _aside(self, work: Callable[[Session], T], then: Callable[[T], object] = bool) -> T:
        """Does blocking work on a thread and a connection of its own, which stays open for `then`."""

        async def do() -> T:
            return work(session)

        with closing(self._session.child(Threads())) as session:
            then(result := await parallel.in_thread(self._session.runtime, do()))
            return result

    async def load(self, /, step: int | None = None, **things: object) -> int:
        """Loads some parts of a checkpoint, the latest by default, and returns its step. It disturbs no trainer."""
        parts, (rank, _) = Parts(things), self._place()

        def find(session: Session) -> Checkpoint:
            return open_newest(Snapshot(session, self._prefix), step, lambda it: it.verify(parts.names, rank))

        return (await self._aside(find, lambda found: parts.load(parts.sources(found, rank, None)))).step

    async def blob(self, part: str = "model", step: int | None = None) -> Blob:
        """A part as one safetensors file of whole tensors, which are named as in its `state_dict`.

        A large part must first be put together, which `smpdc checkpoints export` spares.
        """

        def assemble(session: Session) -> Blob:
            snapshot = Snapshot(session, self._prefix)
            found = Checkpoint(snapshot, max(snapshot.series.saved, default=0) if step is None else step)
            if not ((file := found.file(self._rank, part)).blobs or file.is_sharded):
                return Blob(file.digest)
            found.verify([part], self._rank)
            whole = write_whole(
                found.source(self._rank, part), lambda size: run(buffers.lease(session, size))
            )
            return Blob(run(buffers.store(session, whole, None, 0, _ASSEMBLED_MS)).digest)

        return await self._aside(assemble)

    async def delete(self, step: int) -> None:
        """Deletes one checkpoint. If it is the latest, all ranks must then `restore` before they save again."""
        await self._drop(step, lambda each: each == step, ends_run=False)

    async def roll_back(self, step: int) -> None:
        """Deletes every checkpoint after `step`. All ranks must then `restore` before they save again."""
        await self._drop(step, lambda each: each > step, ends_run=True)
        self._parts = None

    async def _drop(self, step: int, is_dropped: Callable[[int], bool], *, ends_run: bool) -> None:
        async def drop(series: Series) -> None:
            series.shards(step)
            if ends_run or step == series.latest:
                series.end_run()
            for each in list(filter(is_dropped, series.saved)):
                series.take("saved", each)

        await self.wait()
        await Series.update(self._session, self._prefix, fence := self._fence(), drop)
        await self._aside(lambda session: collect(session, self._prefix, fence))

    def _is_due(self, writer: Writer, step: int, every: int) -> bool:
        if step == self._last_step:
            return writer.has_failed and (step + 1) % every == 0
        return (step + 1) // every > (self._last_step + 1) // every

    async def _copy(self, writer: Writer, parts: Parts) -> tuple[dict[str, Any], dict[str, Layout]]:
        """The state at one moment. Under asyncio that is now, because other tasks run during any wait."""
        copies: dict[str, Any] | None
        while True:
            if not self._session.runtime.suspends:
                await self._outlast(self.wait)
                await writer.wait_until_prepared()
            layouts = parts.layouts()
            sizes = {name: layout.size for name, layout in layouts.items()}
            if (copies := writer.take_buffers(sizes)) is not None:
                break
            if self._session.runtime.suspends:
                copies = {
                    name: Mapped(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)) for name, size in sizes.items()
                }
                break
            await writer.in_thread(writer.lease_buffers(sizes))
        for name, layout in layouts.items():
            layout.write(copies[name])
        return copies, layouts


class Restoration:
    """`Checkpoints.restore` in two blocking halves, for a trainer that makes its objects after it sees the checkpoint."""

    def __init__(self, checkpoints: Checkpoints, parts: list[str]) -> None:
        self._checkpoints = checkpoints
        self.found = run(checkpoints._join(parts, None))

    def finish(self, things: dict[str, object], *, load: bool = True) -> None:
        """Makes `things` what is saved from now on. Without `load`, the trainer fills them itself."""
        found, self.found = self.found, None
        if found is not None and not load:
            found.snapshot.close()
        run(self._checkpoints._fill(self._checkpoints._admit(things), found if load else None))


def _numbers(metrics: Mapping[str, float] | None) -> Fields:
    numbers = {
        text("a metric's name", name): float(getattr(it, "detach", lambda it=it: it)())
        for name, it in (metrics or {}).items()
    }
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}
