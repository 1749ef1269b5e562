"""The keys of one series of checkpoints, under `.smpdc/checkpoints/NAME/`.

    staged/STEP/RANK/PART   a blob that waits for the other ranks; the last to get there moves them all to
    saved/STEP/RANK/PART    a checkpoint
    damaged/STEP/RANK/PART  one that was passed over, kept until the next is saved
    about/STEP              a checkpoint's time and metrics
    keep, best              how many of the latest stay, or 0 for all; and how many of the best, by which metric
    held/STEP               says that the depot has keys for the step, and has the metrics of its staged shards
    storing/WRITER          the step that a writer is storing

The ranks that train together are a run:

    trainer/RANK            names the one `restore` whose saves count
    alive/RANK              a fence without a role, which ends with that trainer's connection
    verified                is there once a trainer has verified all ranks' shards of the latest checkpoint
    base                    the step that the run has gone back to, until its first checkpoint replaces the later ones

Beside the series, `.smpdc/checkpoint-blobs/NAME/STEP/…` keep alive the blobs that a part's index names.
`.smpdc/checkpoint-mirrors/NAME` lists the mirror's checkpoints that this store has had, and
`.smpdc/checkpoint-paths/NAME` has the step of each of Lightning's files.
"""

import time
from collections.abc import Awaitable, Callable, Mapping

from .._errors import Conflict, NotFound
from .._transport.link import Fields
from .._transport.session import Backoff, Session
from .._values import check_name, decode, encode

# The digest of each part.
Shard = dict[str, str]

_KEEP = 3


def series_prefix(name: str) -> str:
    return f".smpdc/checkpoints/{check_name('the name of a series', name)}/"


class Series:
    """The keys as of `index`, and the changes to make to them."""

    def __init__(self, prefix: str, index: int, entries: list[Fields]) -> None:
        self.index = index
        self.staged: dict[int, dict[int, Shard]] = {}
        self.saved: dict[int, dict[int, Shard]] = {}
        self.damaged: dict[int, dict[int, Shard]] = {}
        self.trainers: dict[int, str] = {}
        self.fences: dict[int, str] = {}
        self.is_verified = False
        self.base: int | None = None
        self.about: dict[int, Fields] = {}
        self.held: dict[int, Fields] = {}
        self.storing: dict[str, int] = {}
        self.keep: int | None = None
        self.best: Fields | None = None
        self._prefix = prefix
        self._writes: dict[str, Fields] = {}
        self._places = {"staged": self.staged, "saved": self.saved, "damaged": self.damaged}
        for entry in entries:
            match entry["key"].removeprefix(prefix).split("/"), entry["value"]:
                case ["trainer", rank], token:
                    self.trainers[int(rank)] = token
                case ["alive", rank], fence:
                    self.fences[int(rank)] = fence
                case ["verified"], _:
                    self.is_verified = True
                case ["keep"], keep:
                    self.keep = keep
                case ["best"], best:
                    self.best = decode(best)
                case ["base"], step:
                    self.base = step
                case ["about", step], about:
                    self.about[int(step)] = decode(about)
                case ["held", step], metrics:
                    self.held[int(step)] = decode(metrics)
                case ["storing", writer], step:
                    self.storing[writer] = step
                case [place, step, rank, part], {"blob": digest} if place in self._places:
                    self._places[place].setdefault(int(step), {}).setdefault(int(rank), {})[part] = digest

    @classmethod
    async def read(cls, session: Session, prefix: str) -> "Series":
        return cls(prefix, *await session.snapshot(prefix))

    @classmethod
    async def update(
        cls, session: Session, prefix: str, fence: str | None, change: Callable[["Series"], Awaitable[None]]
    ) -> "Series":
        """One commit, guarded by every key of the series: all ranks' models and optimizers together."""
        backoff = Backoff(session)
        while True:
            series = await cls.read(session, prefix)
            await change(series)
            guard = {"prefix": prefix, "index": series.index}
            proposal = {"ranges": [guard], "writes": list(series._writes.values())}
            try:
                if series._writes:
                    series.index = (await session.propose(fence, None, proposal)).index
                return series
            except Conflict as error:
                await backoff.after_conflict(error)

    @property
    def latest(self) -> int | None:
        """The checkpoint that the run goes on from."""
        return self.base if self.base in self.saved else max(self.saved, default=None)

    def has(self, step: int) -> bool:
        """Leaves out those that the run has gone back from."""
        return step in self.saved and step <= (self.latest or 0)

    def ranking(self, about: Mapping[int, Fields] | None = None) -> list[int]:
        """The checkpoints that have the metric, the best first."""
        best, about = self.best or {"metric": "loss", "mode": "min"}, self.about if about is None else about
        scores = {step: it["metrics"].get(best["metric"]) for step, it in about.items()}
        sign = 1 if best["mode"] == "min" else -1
        return [
            step for _, step in sorted((sign * it, step) for step, it in scores.items() if it is not None)
        ]

    def survivors(self, about: Mapping[int, Fields], keep: int | None) -> set[int]:
        return {
            *sorted(about)[-(keep or 0) :],
            *self.ranking(about)[: self.best["count"] if self.best else 0],
        }

    def prune(self, keep: int | None) -> None:
        kept = self.survivors({step: self.about.get(step, {"metrics": {}}) for step in self.saved}, keep)
        for old in self.saved.keys() - kept - {self.latest}:
            self.take("saved", old)

    def unused(self) -> set[int]:
        """The steps whose keys in the depot nothing needs."""
        staged = {step for step, shards in self.staged.items() if shards}
        return (
            self.held.keys() - staged - self.saved.keys() - self.damaged.keys() - set(self.storing.values())
        )

    def set_about(self, step: int, about: Fields) -> None:
        self.about[step] = about
        self.write(f"about/{step:020}", encode(about))

    def set_held(self, step: int, metrics: Fields) -> None:
        self.held[step] = metrics
        self.write(f"held/{step:020}", encode(metrics))

    def shards(self, step: int | None) -> dict[int, Shard]:
        if not self.saved:
            raise NotFound("there is no checkpoint yet")
        if step is None or step not in self.saved:
            raise NotFound(f"there is no checkpoint of step {step}, only of {sorted(self.saved)}")
        return self.saved[step]

    def staged_by(self, rank: int) -> list[int]:
        return sorted(step for step, shards in self.staged.items() if rank in shards)

    def write(self, key: str, value: object) -> None:
        key = self._prefix + key
        self._writes[key] = {"key": key, "delete": True} if value is None else {"key": key, "value": value}

    def delete_outside(self, key: str) -> None:
        """A key beside the series, by its whole name, in the same commit."""
        self._writes[key] = {"key": key, "delete": True}

    def put(self, place: str, step: int, shards: dict[int, Shard]) -> None:
        self._places[place].setdefault(step, {}).update(shards)
        for rank, shard in shards.items():
            for part, digest in shard.items():
                self.write(f"{place}/{step:020}/{rank}/{part}", {"blob": digest})

    def take(self, place: str, step: int, rank: int | None = None) -> dict[int, Shard]:
        """Removes the shards of a step, or one of them."""
        steps = self._places[place]
        if place == "saved" and self.about.pop(step, None) is not None:
            self.write(f"about/{step:020}", None)
        shards = steps.pop(step) if rank is None else {rank: steps[step].pop(rank)}
        for each, shard in shards.items():
            for part in shard:
                self.write(f"{place}/{step:020}/{each}/{part}", None)
        return shards

    def publish(self, step: int) -> None:
        """Makes a checkpoint of a step that all ranks have staged."""
        # A series that was never told how many to keep does not shrink.
        keep = max(_KEEP, 0 if self.best else len(self.saved)) if self.keep is None else self.keep
        for later in [each for each in self.saved if not self.has(each) or each == step]:
            self.take("saved", later)
        self.set_base(None)
        self.put("saved", step, self.take("staged", step))
        self.set_about(step, {"time_ms": time.time_ns() // 1_000_000, "metrics": self.held.get(step, {})})
        self.set_held(step, {})
        for old in [each for each in self.staged if each < step]:
            self.take("staged", old)
        for old in list(self.damaged):
            self.take("damaged", old)
        self.prune(keep)

    def set_base(self, step: int | None) -> None:
        if step != self.base:
            self.base = step
            self.write("base", step)

    def end_run(self) -> None:
        """Its trainers save no more, and what they have staged completes no checkpoint."""
        for step in list(self.staged):
            self.take("staged", step)
        for rank in self.trainers:
            self.write(f"trainer/{rank}", None)
        for rank in self.fences:
            self.write(f"alive/{rank}", None)
        for writer in self.storing:
            self.write(f"storing/{writer}", None)
        self.write("verified", None)
        self.set_base(None)
        self.trainers, self.fences, self.storing, self.is_verified = {}, {}, {}, False
