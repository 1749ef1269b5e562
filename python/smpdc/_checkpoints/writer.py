"""One rank's part in a run: joining it, and storing its saves.

It has a connection of its own, which only its threads use. So a save goes on while an event loop is blocked or
after it has closed, and waits for nothing that a signal handler may have interrupted.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from .._errors import BadState, Compacted, Damaged, Error, Frozen, Invalid, NotFound, StaleOwner, Unavailable
from .._flows import buffers as _buffers
from .._flows.buffers import Buffer, Mapped
from .._transport.link import Fields
from .._transport.session import POLL_MS, Backoff, Session
from .._transport.threads import Threads, ThreadTask, run
from .._values import encode, milliseconds
from . import devices, ending, parallel
from .depot import Depot, Displaced, collect
from .mirror import Mirror
from .packing import Places, places_of, store_part
from .reading import Checkpoint, Snapshot, open_newest
from .remote import Remote
from .series import Series, Shard
from .staging import Layout

T = TypeVar("T")

# How many saves a rank may be ahead of the slowest, and how long one more waits for that to catch up.
_STAGED_MAX = 8
_CATCH_UP_SECONDS = 5.0
# A state that grows a little must not cost a new buffer.
_SLACK_BYTES = 64 << 10
# How much longer than this rank's the others' last save may take, before that is worth a warning.
_LAST_SAVE_SECONDS = 1.0
logger = logging.getLogger("smpdc")


class Writer:
    def __init__(self, parent: Session, prefix: str, rank: int, ranks: int) -> None:
        self.pid = os.getpid()
        self.fence: str | None = None
        self.has_failed = False
        self._runtime = parent.runtime
        self._session = parent.child(Threads())
        self._prefix, self._rank, self._ranks = prefix, rank, ranks
        self._token = os.urandom(12).hex()
        # What this rank has restored or saved, by step: the only states that its next save may succeed.
        self._lineage: dict[int, Shard] = {}
        self._has_saved = False
        # The step of the last save, while it waits for other ranks, and how long it took to store.
        self._incomplete: tuple[int, float] | None = None
        self._saves: list[ThreadTask[None]] = []
        self._storing = threading.RLock()
        # Sets of buffers that no save is using. There is one, unless saves have interrupted each other.
        self._idle: list[dict[str, Buffer]] = []
        self._preparing: ThreadTask[None] | None = None
        # By part, what the latest save or the restored checkpoint has stored.
        self._places: dict[str, Places] = {}
        self._mirror: Mirror | None = None

    async def in_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return await parallel.in_thread(self._runtime, work)

    async def join_run(self, parts: list[str], step: int | None, remote: Remote | None) -> Checkpoint | None:
        """Becomes this rank's trainer, and opens the checkpoint that the run goes on from. The caller closes its snapshot."""
        if remote is not None:
            self._mirror = Mirror(self._session, self._prefix, self.fence, remote)
            self._mirror.catch_up(step, f"mirror-{self._rank}")

        async def take_over(series: Series) -> None:
            self._check_fit(series, parts, step)
            if self._rank in series.trainers or series.base != step or not await self._are_all_alive(series):
                # Other ranks may be fetching from the mirror.
                series.storing = {
                    writer: it
                    for writer, it in series.storing.items()
                    if not writer.startswith("mirror") or not remote
                }
                series.end_run()
            series.set_base(step)
            await self._enrol(series)

        series = await Series.update(self._session, self._prefix, self.fence, take_over)
        if not series.saved:
            return None
        if series.trainers:
            # The first rank verifies every shard, so that all pass over the same checkpoints.
            await self._wait_until(lambda now: now.is_verified, self._session.patience)
        snapshot = Snapshot(self._session, self._prefix)
        try:
            return await self._open(snapshot, step)
        except BaseException:
            snapshot.close()
            raise

    async def _open(self, snapshot: Snapshot, step: int | None) -> Checkpoint:
        series = snapshot.series
        found = open_newest(snapshot, step, bool if series.is_verified else self._verify)
        self._lineage = {found.step: found.shards.get(self._rank, {})}
        self._places = {
            part: places_of(found.file(self._rank if self._rank < found.ranks else 0, part))
            for part in found.shards.get(self._rank, found.shards[0])
        }

        async def settle(now: Series) -> None:
            for later in [
                each for each in now.saved if found.step < each and each in series.saved and step is None
            ]:
                now.put("damaged", later, now.take("saved", later))
            if self._ranks > 1:
                now.write("verified", 1)

        if not series.is_verified:
            await Series.update(self._session, self._prefix, self.fence, settle)
        return found

    def _verify(self, checkpoint: Checkpoint) -> None:
        try:
            checkpoint.verify()
        except (Damaged, NotFound) as error:
            if self._mirror is None or not self._mirror.mend(checkpoint, f"mirror-{self._rank}"):
                raise
            logger.warning(
                "checkpoint %d was damaged, and is mended from the mirror: %s", checkpoint.step, error
            )

    async def settle_in(self, keep: int | None, best: Fields | None) -> None:
        """Once the state is loaded: tells the series what to keep, frees the rest, and starts to mirror."""

        async def tell(series: Series) -> None:
            if best is not None and best != series.best:
                series.best = best
                series.write("best", encode(best))
            if keep is not None and keep != series.keep:
                series.write("keep", keep)
            series.prune(keep)

        await Series.update(self._session, self._prefix, self.fence, tell)
        collect(self._session, self._prefix, self.fence)
        if self._rank != 0:
            self._mirror = None
        if self._mirror is not None:
            ending.savers.add(self)
            ending.finish_before_thread_pools()
            self._mirror.start()

    def prepare(self, layouts: dict[str, Layout]) -> None:
        """Leases buffers in the background. If that fails, the save will say why."""
        sizes = {name: layout.size for name, layout in layouts.items()}
        on_gpu = [name for name, layout in layouts.items() if layout.is_on_gpu]

        async def lease() -> None:
            with suppress(Error):
                buffers = await self._leased(sizes)
                for name in on_gpu:
                    devices.pin(buffers[name])
                self._idle.append(buffers)

        if not ending.is_ending() and (self._preparing is None or self._preparing.done()):
            self._preparing = ThreadTask(lease())

    async def wait_until_prepared(self) -> None:
        if self._preparing is not None and not self._preparing.done():
            await self._runtime.wait_for(self._preparing.ended)

    async def add_metrics(self, step: int, metrics: Fields) -> None:
        async def add(series: Series) -> None:
            if series.has(step) and step in series.about:
                series.set_about(
                    step, series.about[step] | {"metrics": metrics | series.about[step]["metrics"]}
                )
            elif step in series.staged:
                series.set_held(step, metrics | series.held.get(step, {}))

        await Series.update(self._session, self._prefix, self.fence, add)

    def take_buffers(self, sizes: dict[str, int]) -> dict[str, Buffer] | None:
        """Buffers of at least these sizes, if they are at hand."""
        with suppress(IndexError):
            buffers = self._idle.pop()
            if all(name in buffers and len(buffers[name]) >= size for name, size in sizes.items()):
                return buffers
            self._idle.append(buffers)
        return None

    async def lease_buffers(self, sizes: dict[str, int]) -> None:
        self._idle.append(await self._leased(sizes))

    def start(self, step: int, copies: dict[str, Any], layouts: dict[str, Layout], metrics: Fields) -> None:
        """Stores `copies`, which came from `take_buffers` or are private memory."""
        ending.savers.add(self)
        self.has_failed = False
        is_ending = ending.is_ending()
        self._saves.append(ThreadTask(self._save(step, copies, layouts, metrics), at_once=is_ending))
        if is_ending:
            ending.finish()

    @property
    def is_storing(self) -> bool:
        return self.pid == os.getpid() and not all(save.done() for save in self._saves)

    async def wait(self) -> None:
        """Waits for every save, and raises a failure once."""
        while self.pid == os.getpid() and (saves := self._saves[:1]):
            await self._runtime.wait_for(saves[0].ended)
            with suppress(ValueError):
                self._saves.remove(saves[0])
            self._settle()
            await saves[0].join()

    async def finish(self) -> None:
        """As `wait`, and for the mirror too. It warns if the last save has not become a checkpoint."""
        await self.wait()
        if (self._incomplete is not None or self._mirror is not None) and self.pid == os.getpid():
            await self.in_thread(self._conclude())

    async def _conclude(self) -> None:
        await self._warn_if_incomplete()
        if self._mirror is not None and not self.is_closed:
            self._mirror.finish()

    def close(self) -> None:
        self._session.close()
        self._incomplete = None
        self._settle()
        for buffer in (buffer for buffers in self._idle[:] for buffer in buffers.values()):
            buffer.close()
        self._idle.clear()

    @property
    def is_closed(self) -> bool:
        return self._session.is_closed

    def finish_at_exit(self) -> list[Exception]:
        failures = []
        while self._saves:
            try:
                run(self._saves.pop(0).join())
            except Exception as failure:  # noqa: BLE001 (it becomes the exit status)
                failures.append(failure)
        try:
            run(self._conclude())
        except Error as failure:
            failures.append(failure)
        return failures

    def _settle(self) -> None:
        ending.unsettled.discard(self)
        if self._saves or self._incomplete:
            ending.unsettled.add(self)

    def _check_fit(self, series: Series, parts: list[str], step: int | None) -> None:
        if step is None and not series.saved:
            return
        shards = series.shards(step := max(series.saved) if step is None else step)
        held = shards[self._rank] if len(shards) == self._ranks else shards[0]
        if not held.keys() <= set(parts):
            raise Invalid(
                f"checkpoint {step} holds {sorted(held)}, not only {sorted(parts)}; "
                "pass all of its parts, or load() some and go on in a series of another name"
            )

    async def _are_all_alive(self, series: Series) -> bool:
        try:
            for rank in series.trainers:
                if rank >= self._ranks or rank not in series.fences:
                    return False
                if series.fences[rank]:
                    await self._session.ask("owner.renew", fence=series.fences[rank])
        except BadState:
            return False
        return True

    async def _enrol(self, series: Series) -> None:
        series.write(f"trainer/{self._rank}", self._token)
        if self._ranks == 1:
            return
        backoff = Backoff(self._session)
        while True:
            try:
                fence = await self._session.roleless_fence(self._session.link())
                break
            except Unavailable as error:
                await backoff.after_outage(error)
            except (Invalid, BadState):
                # A domain with a single owner gives no such fence. Its one role tells runs apart.
                fence = ""
                break
        series.write(f"alive/{self._rank}", fence)

    async def _wait_until(self, holds: Callable[[Series], bool], seconds: float) -> Series:
        """The series once that `holds`, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            series = await Series.read(self._session, self._prefix)
            wait_ms = min(POLL_MS, milliseconds(deadline - time.monotonic()))
            if holds(series) or not wait_ms:
                return series
            with suppress(Compacted):
                await self._session.ask(
                    "state.watch",
                    prefix=self._prefix,
                    after_index=series.index,
                    wait_ms=wait_ms,
                    background=True,
                )

    async def _leased(self, sizes: dict[str, int]) -> dict[str, Buffer]:
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = {}
        for name, size in sizes.items():
            if name in buffers and len(buffers[name]) < size:
                buffers.pop(name).close()
            if name not in buffers:
                buffers[name] = await _buffers.lease(self._session, size + _SLACK_BYTES)
        return buffers

    async def _save(
        self, step: int, copies: dict[str, Any], layouts: dict[str, Layout], metrics: Fields
    ) -> None:
        sizes = {name: layout.size for name, layout in layouts.items()}
        with self._storing:
            try:
                for layout in layouts.values():
                    layout.settle()
                if not all(isinstance(copy, Buffer) for copy in copies.values()):
                    private: dict[str, Mapped] = copies
                    copies = await self._leased(sizes)
                    for name, size in sizes.items():
                        copies[name].memory[:size] = private.pop(name).memory[:size]
                # A signal handler's save can overtake the one that it interrupted.
                if all(each <= step for each in self._lineage):
                    await self._store(step, copies, layouts, metrics)
                (ending.unsettled.add if self._incomplete else ending.unsettled.discard)(self)
            except Exception as error:
                self.has_failed = True
                if isinstance(error, Frozen):
                    copies = {}  # The daemon will read these buffers when it wakes.
                ending.unsettled.add(self)
                logger.error("checkpoint %d was not saved: %s", step, str(error))
                raise
            finally:
                # A lease ends with its connection.
                leased = {name: each for name, each in copies.items() if isinstance(each, Buffer)}
                self._idle[:] = [{name: each for name, each in leased.items() if each._link.failure is None}]

    async def _store(
        self, step: int, buffers: dict[str, Buffer], layouts: dict[str, Layout], metrics: Fields
    ) -> None:
        if self._incomplete is not None:
            await self._wait_until(
                lambda now: len(now.staged_by(self._rank)) < _STAGED_MAX, _CATCH_UP_SECONDS
            )
        backoff, began = Backoff(self._session), time.monotonic()
        shard: Shard = {}
        # The oldest step that this rank had to give up, and the ranks that had not saved it.
        dropped: list[tuple[int, list[int]]] = []

        async def stage(series: Series) -> None:
            dropped.clear()
            self._check_succession(series)
            if series.has(step):
                return
            series.set_held(
                step,
                metrics | series.held.get(step, {}) if self._rank else series.held.get(step, {}) | metrics,
            )
            await self._enrol(series)
            self._lineage[step] = dict(shard)
            series.put("staged", step, {self._rank: self._lineage[step]})
            if not self._lacking(series, step):
                series.publish(step)
            for old in series.staged_by(self._rank)[:-_STAGED_MAX]:
                dropped.append((old, self._lacking(series, old)))
                series.take("staged", old, self._rank)

        while True:
            depot = Depot(
                self._session, self.fence, self._prefix, step, str(self._rank), is_shared=self._ranks > 1
            )
            try:
                places = {}
                for name in () if depot.begin(self._check_succession).has(step) else layouts:
                    shard[name], places[name] = store_part(
                        depot, layouts[name], buffers[name], self._places.get(name, {})
                    )
                series, self._places = depot.finish(stage), self._places | places
                break
            except Displaced as error:
                await backoff.after_conflict(error)
            except Exception as error:
                depot.abandon(error)
                raise
        self._has_saved = True
        self._incomplete = None if series.has(step) else (step, time.monotonic() - began)
        if dropped:
            self._incomplete = None
            raise BadState(
                f"rank {self._rank} has saved {_STAGED_MAX} steps since {dropped[0][0]}, which ranks {dropped[0][1]} "
                f"have not saved; a checkpoint needs all {self._ranks} ranks to save the same step"
            )
        self._warn_of_skipped(series, step)

    def _check_succession(self, series: Series) -> None:
        # Until its first save a trainer is of no run in particular, so that ranks may restore in any order.
        if series.trainers.get(self._rank, None if self._has_saved else self._token) != self._token:
            raise StaleOwner(
                f"rank {self._rank} or another of its run was restored elsewhere, or rolled back; stop, or restore "
                "again. Processes that train side by side each need their own `rank`"
            )
        if (latest := series.latest) is not None:
            if series.saved[latest].get(self._rank, {}) != self._lineage.get(latest):
                raise StaleOwner(
                    f"the model and optimizer of checkpoint {latest} are not those that this rank went on from; "
                    "restore again"
                )
            self._lineage = {each: shard for each, shard in self._lineage.items() if each >= latest}

    def _lacking(self, series: Series, step: int) -> list[int]:
        shards = series.saved[step] if series.has(step) else series.staged[step]
        return [rank for rank in range(self._ranks) if rank not in shards]

    def _warn_of_skipped(self, series: Series, step: int) -> None:
        """Steps only rise, so a rank that has gone past one will never save it."""
        own = series.staged_by(self._rank)
        previous = own[-2] if len(own) > 1 else -1
        for other in sorted(each for each in series.staged if each > previous and series.staged[each]):
            ranks = sorted(series.staged[other])
            if other < step:
                logger.warning(
                    "ranks %s saved step %d and rank %d did not, so it is no checkpoint",
                    ranks,
                    other,
                    self._rank,
                )
            elif other > step and (gone := [rank for rank in ranks if rank in self._lacking(series, step)]):
                logger.warning(
                    "rank %d saved step %d and ranks %s did not, so it is no checkpoint",
                    self._rank,
                    step,
                    gone,
                )
                self._incomplete = None
                return

    async def _warn_if_incomplete(self) -> None:
        incomplete, self._incomplete = self._incomplete, None
        if incomplete is None:
            return
        step, seconds = incomplete
        with suppress(Error):
            # A mirror has nobody else to take the last checkpoint.
            seconds += _LAST_SAVE_SECONDS if self._mirror is None else self._session.patience
            series = await self._wait_until(lambda now: step not in now.staged_by(self._rank), seconds)
            if step in series.staged_by(self._rank):
                lacking = self._lacking(series, step)
                logger.warning("step %d is no checkpoint until ranks %s save it too", step, lacking)
