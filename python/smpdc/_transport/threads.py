"""The runtime that blocks. Its coroutines never suspend."""

import os
import select
import socket
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .._errors import BadState, Disconnected, Frozen
from .link import INTERRUPTED, Completion, Link, Reply

T = TypeVar("T")

# Another thread may close the socket just before a poll, and its number may be used again at once.
_POLL_SECONDS_MAX = 1.0
# A signal handler may be keeping the reader from its turn.
_FOLLOW_SECONDS_MAX = 0.1
_SPIN_SECONDS = 0.0005
_BUSY_SECONDS_MAX = 0.25
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    work.close()
    raise BadState("a blocking call cannot await; use smpdc.aio with asyncio")


def is_held(lock: "threading.RLock") -> bool:
    """Whether this thread holds it. No flag of ours could be set in the same instant as the lock is taken."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


class ThreadLink(Link):
    """One waiting thread reads for all, so a lone caller crosses no thread.

    A signal handler can run after any call, and may raise, wait for another thread, or use this very link. So
    locks are taken only by `with` and never held while waiting for a reply, there is no `Condition`, which an
    interrupt can leave locked, and nobody depends on the reader to go on.
    """

    def __init__(self, path: str, patience: float) -> None:
        super().__init__(path, patience)
        self._writing = threading.RLock()
        self._receiving = threading.RLock()
        self._electing = threading.RLock()
        # Its thread, and a token of its turn.
        self._reader: tuple[int, object] | None = None
        self._is_quick = True
        self._core_busy_until = 0.0
        # Each is a held lock on which a thread waits, for one of these replies or for its turn to read.
        self._followers: dict[threading.Lock, tuple[Reply, Reply]] = {}

    def is_interrupted(self) -> bool:
        return is_held(self._writing) or is_held(self._receiving) or is_held(self._electing)

    async def _wait(self, reply: Reply, other: Reply, seconds: float) -> None:
        deadline, has_stood_in = time.monotonic() + seconds, False
        while not (reply.done or other.done) and (left := deadline - time.monotonic()) > 0:
            if self.is_interrupted():
                raise Disconnected(INTERRUPTED)
            if self.failure is not None:
                self._fail_pending()
            has_stood_in |= self._take_turn(reply, other, min(left, _POLL_SECONDS_MAX))
        if self._followers and self._reader is None:
            self._wake_followers()  # It may have been woken to read for them.
        if has_stood_in:
            # The reader would sleep through a reply that was read for it. The answer to this wakes it.
            self.send("daemon.status", {})

    async def catch_up(self) -> None:
        if self._reader is None and not self.is_interrupted() and self._take_turn(self.ended, self.ended, 0):
            self.send("daemon.status", {})

    def _take_turn(self, reply: Reply, other: Reply, seconds: float) -> bool:
        """Reads once, or waits while another thread does. Says whether it read something in the reader's place."""
        thread, turn = own = threading.get_ident(), threading.Lock()
        was_woken = False
        try:
            with self._electing:
                if reply.done or other.done:
                    return False
                reader = self._reader = self._reader or own
                if reader[0] != thread:
                    turn.acquire()
                    self._followers[turn] = reply, other
            if reader[0] == thread:
                if not self._poll(seconds):
                    return False
            elif was_woken := turn.acquire(timeout=min(seconds, _FOLLOW_SECONDS_MAX)):
                return False
            with self._receiving:
                return self._receive() and reader is not own
        finally:
            if self._reader is own:
                self._reader = None
            if not was_woken:
                self._followers.pop(turn, None)
                self._wake_followers()

    def _wake_followers(self) -> None:
        """Those who have their replies, and one to read for the rest."""
        with self._electing:
            needs_reader = self._reader is None
            for turn, (reply, other) in list(self._followers.items()):
                is_answered = reply.done or other.done
                if (is_answered or needs_reader) and self._followers.pop(turn, None) is not None:
                    needs_reader &= is_answered
                    turn.release()

    def _poll(self, seconds: float) -> bool:
        """Spins before it sleeps, while replies come so soon that waking up would be much of the wait."""
        start, readable = time.monotonic(), self._poller(select.POLLIN)
        if self._is_quick and start >= self._core_busy_until:
            end = start + min(seconds, _SPIN_SECONDS)
            while not self._followers and time.monotonic() < end:
                if readable.poll(0):
                    return True
                os.sched_yield()
            # A yield to a thread that computes gives away a whole time slice, while a sleeper is woken at once.
            if (lost := time.monotonic() - end) > _SPIN_SECONDS:
                self._core_busy_until = end + min(_BUSY_SECONDS_MAX, 50 * lost)
        is_ready = self.failure is None and bool(readable.poll(seconds * 1000))
        self._is_quick = time.monotonic() - start < 2 * _SPIN_SECONDS
        return is_ready

    def _poller(self, event: int) -> "select.poll":
        """A new one, because the one that a signal handler has interrupted cannot be used."""
        poller = select.poll()
        with suppress(ValueError):  # The socket is closed.
            poller.register(self._socket, event)
        return poller

    def _write(self, data: bytes) -> None:
        with self._writing:
            try:
                sent = 0
                while sent < len(data):
                    try:
                        sent += self._socket.send(memoryview(data)[sent:] if sent else data, _SEND_FLAGS)
                    except BlockingIOError:
                        self._make_room()
            except Frozen as error:
                self.fail(str(error), Frozen)
            except OSError as error:
                with self._receiving:
                    self._fail_to_write(error)
                if isinstance(error, TimeoutError):
                    raise  # An alarm's handler raised it, since this socket has no timeout.
            except BaseException:
                self.fail("interrupted in the middle of a request")
                raise

    def _make_room(self) -> None:
        pulse, since = self._pulse(), time.monotonic()
        while True:
            # The daemon stops reading from a client that leaves its replies unread.
            self._take_turn(self.ended, self.ended, 0)
            if self.failure is not None or self._poller(select.POLLOUT).poll(10):
                return
            if time.monotonic() - since >= self._beat():
                next(pulse)
                since = time.monotonic()


class ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()

    async def __aenter__(self) -> None:
        if is_held(self._lock):
            raise BadState(
                "a signal handler cannot use the branch whose call it has interrupted; begin another"
            )
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class ThreadTask(Generic[T]):
    def __init__(self, work: Coroutine[Any, Any, T], *, at_once: bool = False) -> None:
        """`at_once` does the work in this thread."""
        self.ended = Completion()
        self._result: T
        self._error: BaseException | None = None
        self._pid = os.getpid()
        if at_once:
            self._run(work)
        else:
            threading.Thread(target=self._run, args=(work,), name="smpdc", daemon=True).start()

    def _run(self, work: Coroutine[Any, Any, T]) -> None:
        try:
            self._result = run(work)
        except BaseException as error:  # noqa: BLE001 (`join` raises it)
            self._error = error
        self.ended.set()

    def done(self) -> bool:
        return self._pid != os.getpid() or self.ended.is_set

    async def join(self) -> T:
        if self._pid != os.getpid():
            raise BadState("this work belongs to the parent of this process")
        await Threads().wait_for(self.ended)
        if self._error is not None:
            raise self._error
        return self._result

    def cancel(self) -> None:
        pass


class Threads:
    suspends = False

    def connect(self, path: str, patience: float) -> Link:
        return ThreadLink(path, patience)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 (no event loop runs this)

    def lock(self) -> ThreadLock:
        return ThreadLock()

    def spawn(self, work: Coroutine[Any, Any, T]) -> ThreadTask[T]:
        return ThreadTask(work)

    async def wait_for(self, completion: Completion, timeout: float | None = None) -> bool:
        ended = threading.Lock()
        ended.acquire()
        completion.then(ended.release)
        return ended.acquire(timeout=-1 if timeout is None else timeout)
