"""One commit for the records of several runs, since a commit costs the interpreter more than a step does."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field

from .._errors import Error
from .._transport.link import Completion, Fields
from .._transport.session import Session
from .records import spelt

# Of what one run adds to a batch, so that a full one fits a request.
WRITES_MAX = 16
BYTES_MAX = 16 << 10
_RUNS_MAX = 256


@dataclass(eq=False)
class _Batch:
    fence: str | None
    reads: list[Fields] = field(default_factory=list)
    writes: Fields = field(default_factory=dict)
    ended: Completion = field(default_factory=Completion)
    is_committed: bool = False


class Batcher:
    """One batch is in flight while the next fills. The first run of each sends it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.RLock()
        self._open: _Batch | None = None
        self._latest: _Batch | None = None
        self._waiting_threads: set[int] = set()

    async def commit(self, fence: str | None, guard: Fields, writes: Fields) -> bool:
        """False if the caller must commit by itself, and so find out whose fault that was."""
        runtime, thread = self._session.runtime, threading.get_ident()
        if thread in self._waiting_threads and not runtime.suspends:
            return False  # A signal handler would wait for what it has interrupted.
        own = _Batch(fence)
        try:
            self._waiting_threads.add(thread)
            with self._lock:
                batch, earlier = self._open, self._latest
                if batch is None or batch.fence != fence or len(batch.reads) == _RUNS_MAX:
                    batch = self._open = self._latest = own
                batch.reads.append(guard)
                batch.writes |= writes
            if batch is not own:
                await runtime.wait_for(batch.ended)
                return batch.is_committed
            if earlier is not None and not earlier.ended.is_set:
                await runtime.wait_for(earlier.ended)
            self._close(own)
            with suppress(Error):
                await self._session.propose(fence, None, {"reads": own.reads, "writes": spelt(own.writes)})
                own.is_committed = True
            return own.is_committed
        finally:
            self._close(own)
            own.ended.set()
            self._waiting_threads.discard(thread)

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            if self._open is batch:
                self._open = None
