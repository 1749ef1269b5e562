"""Checkpoints of several ranks, each whole or not there.

Under `.smpdc/checkpoints/NAME/`, a rank puts its blobs at `staged/STEP/RANK/PART`. The last rank to get there
moves them all to `saved/STEP/RANK/PART`. `trainer/RANK` names the one `restore` whose saves still count.
"""

import logging
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass

from . import _buffers, _safetensors
from ._errors import BadState, Conflict, Invalid, NotFound, Rejected, StaleOwner
from ._link import Fields, Task
from ._parts import GlobalGenerators, Part, parts_of
from ._results import Blob
from ._session import Backoff, Session
from ._values import check_name, check_positive

# The digest of each part.
Shard = dict[str, str]

# How many saves a rank may be ahead of the slowest before its oldest is dropped.
_STAGED_MAX = 8
# A header grows with the digits of the values in it, which must not cost a new buffer.
_SLACK_BYTES = 64 << 10
logger = logging.getLogger("smpdc")


@dataclass
class _Shelf:
    """The keys of one series as of `index`, by step and rank, and the changes to make to them."""

    prefix: str
    index: int
    staged: dict[int, dict[int, Shard]]
    saved: dict[int, dict[int, Shard]]
    trainers: dict[int, str]
    writes: dict[str, Fields]

    @classmethod
    async def read(cls, session: Session, prefix: str) -> "_Shelf":
        index, entries = await session.snapshot(prefix)
        shelf = cls(prefix, index, {}, {}, {}, {})
        for entry in entries:
            match entry["key"].removeprefix(prefix).split("/"), entry["value"]:
                case ["trainer", rank], token:
                    shelf.trainers[int(rank)] = token
                case ["staged" | "saved" as place, step, rank, part], {"blob": digest}:
                    steps = shelf.staged if place == "staged" else shelf.saved
                    steps.setdefault(int(step), {}).setdefault(int(rank), {})[part] = digest
        return shelf

    def write(self, key: str, value: object) -> None:
        key = self.prefix + key
        self.writes[key] = {"key": key, "delete": True} if value is None else {"key": key, "value": value}

    def put(self, place: str, step: int, shards: dict[int, Shard], *, remove: bool = False) -> None:
        for rank, shard in shards.items():
            for part, digest in shard.items():
                self.write(f"{place}/{step:020}/{rank}/{part}", None if remove else {"blob": digest})

    def staged_by(self, rank: int) -> list[int]:
        return sorted(step for step, shards in self.staged.items() if rank in shards)

    def unstage(self, step: int, rank: int) -> None:
        self.put("staged", step, {rank: self.staged[step][rank]}, remove=True)


class Checkpoints:
    """One rank's view of a series of checkpoints."""

    def __init__(
        self, session: Session, fence: Callable[[], str | None], name: str, keep: int, rank: int, ranks: int
    ) -> None:
        check_positive(keep=keep, ranks=ranks)
        if not 0 <= rank < ranks:
            raise Invalid(f"rank must be from 0 to {ranks - 1}, not {rank}")
        self._session = session
        self._current_fence = fence
        self._prefix = f".smpdc/checkpoints/{check_name('the name of a series', name)}/"
        self._keep, self._rank, self._ranks = keep, rank, ranks
        self._fence: str | None = None
        self._token: str | None = None
        self._parts: dict[str, Part] = {}
        self._buffers: dict[str, _buffers.Buffer] = {}
        # What this rank has restored or saved, by step: the only states that its next save may succeed.
        self._lineage: dict[int, Shard] = {}
        self._next_step = 0
        self._saving: Task[None] | None = None

    async def restore(
        self, /, model: object = None, optimizer: object = None, loader: object = None, **more: object
    ) -> int:
        """Loads the latest checkpoint into these objects, and returns the step after it, or 0 if there is none.

        They are what `save` saves from now on, with the global random generators unless `rng=None`. Whoever
        restored as this rank before can save no more.
        """
        await self.wait()
        things = {"model": model, "optimizer": optimizer, "loader": loader, "rng": GlobalGenerators(), **more}
        parts, token = parts_of(things), os.urandom(12).hex()
        if not parts:
            raise Invalid("there is nothing to checkpoint")

        def take_over(shelf: _Shelf) -> None:
            if shelf.saved:
                self._check_fit(shelf, max(shelf.saved), parts)
            # Or a shard of a run that has died could complete a checkpoint of this one.
            for step in shelf.staged_by(self._rank):
                shelf.unstage(step, self._rank)
            shelf.write(f"trainer/{self._rank}", token)

        self._token, self._fence = None, self._current_fence()
        shelf = await self._update(self._fence, take_over)
        self._lineage, self._next_step = {}, 0
        if shelf.saved:
            step = max(shelf.saved)
            self._lineage, self._next_step = {step: shelf.saved[step][self._rank]}, step + 1
            await self._load(self._lineage[step], parts)
        self._parts, self._token = parts, token
        return self._next_step

    async def save(self, step: int, *, every: int = 1) -> bool:
        """Saves the state after `step`, if it is the last of `every` steps, and says whether it was.

        It returns once the state is copied, and stores it in the background. It first waits for the save before
        it, and raises whatever that one met.
        """
        check_positive(every=every)
        if self._token is None:
            raise BadState("call restore(model, optimizer, loader) first: it says what to save")
        step = operator.index(step)
        is_due = (step + 1) % every == 0
        if self._saving is not None and (is_due or self._saving.done()):
            await self.wait()
        if not is_due:
            return False
        if step < self._next_step:
            raise Invalid(f"steps must rise: cannot save {step} when the next is {self._next_step} or later")
        images = {name: _safetensors.Image(name, part.get()) for name, part in self._parts.items()}
        for name, image in images.items():
            image.write(await self._buffer(name, image.size))
        sizes = {name: image.size for name, image in images.items()}
        self._fence = self._fence or self._current_fence()
        self._saving = self._session.runtime.spawn(self._store(step, sizes), outlives_main=True)
        self._next_step = step + 1
        self._session.unfinished.add(self.wait)
        return True

    async def wait(self) -> None:
        """Returns once this rank's last save is durable. Leaving `lead` or closing the domain waits too."""
        if (saving := self._saving) is not None:
            try:
                await saving.join()
            finally:
                if saving.done():
                    self._saving = None
                    self._session.unfinished.discard(self.wait)

    async def steps(self) -> list[int]:
        """The steps of the checkpoints that every rank has saved, oldest first."""
        return sorted((await _Shelf.read(self._session, self._prefix)).saved)

    async def load(self, /, step: int | None = None, **things: object) -> int:
        """Loads some parts of a checkpoint, the latest by default, and returns its step. It disturbs no trainer."""
        parts, backoff = parts_of(things), Backoff(self._session)
        while True:
            found, shard = await self._find(step, list(parts))
            try:
                await self._load(shard, parts)
                return found
            except NotFound as pruned:
                await backoff.after_conflict(pruned)

    async def blob(self, part: str = "model", step: int | None = None) -> Blob:
        """A part as it is stored: a safetensors file, whose tensors are named as in its `state_dict`."""
        return Blob((await self._find(step, [part]))[1][part])

    async def roll_back(self, step: int) -> None:
        """Deletes every checkpoint after `step`. All ranks must then `restore` before they save again."""
        await self.wait()

        def drop_later(shelf: _Shelf) -> None:
            if step not in shelf.saved:
                raise _missing(step, shelf)
            for place, steps in (("staged", shelf.staged), ("saved", shelf.saved)):
                for later in (each for each in steps if each > step):
                    shelf.put(place, later, steps[later], remove=True)
            for rank in shelf.trainers:
                shelf.write(f"trainer/{rank}", None)

        await self._update(self._current_fence(), drop_later)
        self._token = None

    def _check_fit(self, shelf: _Shelf, step: int, parts: dict[str, Part]) -> None:
        shards = shelf.saved[step]
        if len(shards) != self._ranks:
            raise Invalid(
                f"checkpoint {step} is of {len(shards)} ranks, not {self._ranks}; "
                "load() it, and go on in a series of another name"
            )
        if set(shards[self._rank]) != set(parts):
            raise Invalid(
                f"checkpoint {step} holds {sorted(shards[self._rank])}, not {sorted(parts)}; "
                "pass the same parts, or load() some and go on in a series of another name"
            )

    async def _find(self, step: int | None, parts: list[str]) -> tuple[int, Shard]:
        shelf = await _Shelf.read(self._session, self._prefix)
        step = max(shelf.saved, default=None) if step is None else step
        if step is None or step not in shelf.saved:
            raise _missing(step, shelf)
        shard = shelf.saved[step].get(self._rank, {})
        if lacking := [part for part in parts if part not in shard]:
            raise NotFound(f"rank {self._rank} of checkpoint {step} holds {sorted(shard)}, and not {lacking}")
        return step, shard

    async def _load(self, shard: Shard, parts: dict[str, Part]) -> None:
        # All are opened and verified before any object changes.
        files = {name: await _buffers.load(self._session, Blob(shard[name]), verify=True) for name in parts}
        for name, part in parts.items():
            part.set(_safetensors.read(files.pop(name), copy=part.keeps_tensors))

    async def _buffer(self, name: str, size: int) -> _buffers.Buffer:
        buffer = self._buffers.pop(name, None)
        if buffer is None or len(buffer) < size or not buffer._link.is_usable():
            if buffer is not None:
                buffer.close()
            buffer = await _buffers.lease(self._session, size + _SLACK_BYTES)
        self._buffers[name] = buffer
        return buffer

    async def _store(self, step: int, sizes: dict[str, int]) -> None:
        backoff = Backoff(self._session)
        try:
            while True:
                self._lineage[step] = {
                    name: (await _buffers.store(self._session, self._buffers[name], size)).digest
                    for name, size in sizes.items()
                }
                try:
                    await self._update(self._fence, lambda shelf: self._stage(shelf, step))
                    return
                except Rejected as error:
                    # A restart takes the blobs that no commit has named yet.
                    if not error.decision or error.decision["reason"] != "blob":
                        raise
                    await backoff.after_conflict(error)
        except Exception as error:
            logger.error("checkpoint %d was not saved: %s", step, error)
            raise

    def _stage(self, shelf: _Shelf, step: int) -> None:
        if shelf.trainers.get(self._rank) != self._token:
            raise StaleOwner(
                f"rank {self._rank} was restored elsewhere or rolled back; stop, or restore again. "
                "Processes that train side by side each need their own `rank`"
            )
        if shelf.saved:
            latest = max(shelf.saved)
            if shelf.saved[latest].get(self._rank) != self._lineage.get(latest):
                raise StaleOwner(
                    f"the model and optimizer of checkpoint {latest} are not those that this rank went on from; "
                    "restore again"
                )
            self._lineage = {each: shard for each, shard in self._lineage.items() if each >= latest}
        shards = {**shelf.staged.get(step, {}), self._rank: self._lineage[step]}
        if not all(rank in shards for rank in range(self._ranks)):
            shelf.put("staged", step, {self._rank: self._lineage[step]})
            for old in shelf.staged_by(self._rank)[: 1 - _STAGED_MAX]:
                shelf.unstage(old, self._rank)
            return
        shelf.put("saved", step, {rank: shards[rank] for rank in range(self._ranks)})
        for old in (each for each in shelf.staged if each <= step):
            shelf.put("staged", old, shelf.staged[old], remove=True)
        for old in sorted(shelf.saved, reverse=True)[self._keep - 1 :]:
            shelf.put("saved", old, shelf.saved[old], remove=True)

    async def _update(self, fence: str | None, change: Callable[[_Shelf], None]) -> _Shelf:
        """One commit, guarded by every key of the series: all ranks' models and optimizers together."""
        backoff = Backoff(self._session)
        while True:
            shelf = await _Shelf.read(self._session, self._prefix)
            change(shelf)
            guard = {"prefix": self._prefix, "index": shelf.index}
            proposal = {"ranges": [guard], "writes": list(shelf.writes.values())}
            try:
                await self._session.propose(fence, await self._session.fresh_key(fence), proposal)
                return shelf
            except Conflict as error:
                await backoff.after_conflict(error)


def _missing(step: int | None, shelf: _Shelf) -> NotFound:
    if not shelf.saved:
        return NotFound("there is no checkpoint yet")
    return NotFound(f"there is no checkpoint of step {step}, only of {sorted(shelf.saved)}")
