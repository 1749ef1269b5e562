"""The keys that keep a step's blobs alive: `.smpdc/checkpoint-blobs/NAME/STEP/CONTENT`.

They are many, so they are written as the blobs are stored and deleted afterwards, and publishing stays one small commit.
All ranks share them. One that holds 0 says that a rank is storing that content.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from .._commits.scans import DELETES_MAX
from .._errors import Conflict, Error, LimitExceeded, NotCommitted, Rejected, Unavailable
from .._flows import buffers
from .._transport.link import Fields
from .._transport.session import Backoff, Session
from .._transport.threads import run
from . import parallel
from .series import Series

# A blob is named as soon as it is stored, so one that is not was left by a kill.
_UNNAMED_MS = 5000
# How long the daemon may take to free what a full quota has to spare.
_ROOM_SECONDS = 3.0
# How long to wait for a rank that stores nothing, before storing its content too.
_OTHER_RANK_SECONDS = 10.0
_POLL_SECONDS = 0.02

# Gives a buffer or bytes, with the size and the offset to store.
Content = Callable[[], tuple[Any, int | None, int]]


class Displaced(Conflict):
    """The series has let go of what this writer had stored so far."""


def _prefix_of(series_prefix: str, step: int) -> str:
    return f"{series_prefix.replace('/checkpoints/', '/checkpoint-blobs/', 1)}{step:020}/"


class Depot:
    """It blocks, so its session is one of threads."""

    def __init__(
        self, session: Session, fence: str | None, prefix: str, step: int, writer: str, *, is_shared: bool
    ) -> None:
        self.step = step
        self._session = session
        self._fence = fence
        self._series_prefix = prefix
        self._prefix = _prefix_of(prefix, step)
        self._writer = writer
        self._is_shared = is_shared
        self._version = 0

    def _update(self, change: Callable[[Series], Awaitable[None]]) -> Series:
        return run(Series.update(self._session, self._series_prefix, self._fence, change))

    def begin(self, check: Callable[[Series], object] = bool) -> Series:
        collect(self._session, self._series_prefix, self._fence)

        async def enter(series: Series) -> None:
            check(series)
            series.write(f"storing/{self._writer}", self.step)
            series.set_held(self.step, series.held.get(self.step, {}))

        series = self._update(enter)
        self._version = series.index
        # A damaged checkpoint's keys may name the very blobs that must be stored again.
        self._is_shared &= not series.damaged
        if series.storing.get(self._writer, self.step) != self.step:
            collect(self._session, self._series_prefix, self._fence)
        return series

    def finish(self, change: Callable[[Series], Awaitable[None]]) -> Series:
        """Ends the storing, in the commit of `change`."""

        async def leave(series: Series) -> None:
            is_present = series.storing.pop(self._writer, None) == self.step
            series.write(f"storing/{self._writer}", None)
            await change(series)
            if not is_present:
                raise Displaced("the checkpoint's blobs were freed while it was being stored")

        series = self._update(leave)
        if series.unused():
            collect(self._session, self._series_prefix, self._fence)
        return series

    def abandon(self, cause: BaseException) -> None:
        """Frees what it has stored. Without a daemon, the next writer does."""
        if self._version and not isinstance(cause, Unavailable):
            with suppress(Error):
                self._commit([{"key": f"{self._series_prefix}storing/{self._writer}", "delete": True}])
                collect(self._session, self._series_prefix, self._fence)

    def _commit(self, writes: list[Fields], absent: str | None = None) -> bool:
        """False if the key that should be `absent` is not."""
        marker = f"{self._series_prefix}storing/{self._writer}"
        reads = [
            {"key": marker, "version": self._version},
            *([{"key": absent, "version": 0}] if absent else []),
        ]
        try:
            run(self._session.propose(self._fence, None, {"reads": reads, "writes": writes}))
        except Conflict as error:
            if absent is None or (error.decision or {}).get("key") != absent:
                raise Displaced("the checkpoint's blobs were freed while it was being stored") from None
            return False
        return True

    def keep(self, blobs: Mapping[str, str]) -> bool:
        """Names blobs that are stored already. False if one of them is gone."""
        writes: list[Fields] = [
            {"key": self._prefix + name, "value": {"blob": digest}} for name, digest in blobs.items()
        ]
        try:
            for start in range(0, len(writes), DELETES_MAX):
                self._commit(writes[start : start + DELETES_MAX])
        except Rejected as error:
            if (error.decision or {}).get("reason") != "blob":
                raise
            return False
        return True

    def store(self, contents: Mapping[str, Content]) -> dict[str, str]:
        """Returns the digest of each. What another rank stores under the same name is not stored again."""
        digests: dict[str, str] = {}
        progress = time.monotonic()
        while waiting := [name for name in contents if name not in digests]:
            is_patient = self._is_shared and time.monotonic() - progress < _OTHER_RANK_SECONDS
            obtain = functools.partial(self._share if is_patient else self._store, contents)
            found = parallel.each(obtain, waiting, parallel.DAEMON_THREADS)
            if any(found):
                digests |= {name: digest for name, digest in zip(waiting, found, strict=True) if digest}
                progress = time.monotonic()
            else:
                time.sleep(_POLL_SECONDS)
        return digests

    def _share(self, contents: Mapping[str, Content], name: str) -> str | None:
        key = self._prefix + name
        (entry,) = run(self._session.ask("state.get", keys=[key]))["entries"]
        if entry["value"] is not None:
            return str(entry["value"]["blob"]) if entry["value"] else None
        if not self._commit([{"key": key, "value": 0}], absent=key):
            return None
        return self._store(contents, name)

    def _store(self, contents: Mapping[str, Content], name: str) -> str | None:
        backoff, deadline, given = Backoff(self._session), time.monotonic() + _ROOM_SECONDS, contents[name]()
        while True:
            try:
                digest = run(buffers.store(self._session, *given, _UNNAMED_MS)).digest
            except LimitExceeded as error:
                if not error.is_passing:
                    raise
                if time.monotonic() >= deadline:
                    error.args = (
                        f"{error}; keep fewer checkpoints, or delete some with `smpdc checkpoints delete`",
                    )
                    raise
                time.sleep(_POLL_SECONDS)
                continue
            if self.keep({name: digest}):
                return digest
            run(backoff.after_conflict(Conflict("a blob keeps being freed before it is named")))


def collect(session: Session, prefix: str, fence: str | None) -> None:
    """Deletes the keys of steps that are gone. Whatever it cannot do is left for the next time."""

    async def delete_some(series: Series) -> None:
        for step in sorted(series.unused())[:1]:
            _, entries = await session.snapshot(_prefix_of(prefix, step), DELETES_MAX, keys_only=True)
            for entry in entries:
                series.delete_outside(entry["key"])
            if len(entries) < DELETES_MAX:
                del series.held[step]
                series.write(f"held/{step:020}", None)

    with suppress(NotCommitted):
        while run(Series.update(session, prefix, fence, delete_some)).unused():
            pass
