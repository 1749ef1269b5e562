"""The runtime that blocks. Its coroutines never suspend."""

import os
import select
import socket
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from ._errors import BadState
from ._link import Link, Reply

T = TypeVar("T")

# Another thread may close the socket just before a poll, and its number may be used again at once.
_POLL_SECONDS_MAX = 1.0
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    work.close()
    raise BadState("a blocking call cannot await; use smpdc.aio with asyncio")


class ThreadLink(Link):
    """One waiting thread reads for all, so a lone caller crosses no thread."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._writing = threading.Lock()
        self._reading = threading.Lock()
        self._has_read = threading.Condition(threading.Lock())
        self._followers = 0
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)

    async def wait(self, reply: Reply, other: Reply | None = None, timeout: float | None = None) -> None:
        other = other or reply
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (reply.done or other.done):
            seconds = _POLL_SECONDS_MAX
            if deadline is not None and (seconds := min(seconds, deadline - time.monotonic())) <= 0:
                return
            if not self._read(reply, other, seconds):
                self._follow(reply, other, seconds)

    def _read(self, reply: Reply, other: Reply, seconds: float) -> bool:
        """False if another thread is reading."""
        if not self._reading.acquire(False):
            return False
        try:
            if not (reply.done or other.done) and self._readable.poll(seconds * 1000):
                self._receive()
        finally:
            self._reading.release()
            if self._followers:
                with self._has_read:
                    self._has_read.notify_all()
        return True

    def _follow(self, reply: Reply, other: Reply, seconds: float) -> None:
        with self._has_read:
            self._followers += 1
            try:
                if self._reading.locked() and not (reply.done or other.done):
                    self._has_read.wait(seconds)
            finally:
                self._followers -= 1

    def _write(self, data: bytes) -> None:
        with self._writing:
            try:
                rest = memoryview(data)
                while rest:
                    try:
                        rest = rest[self._socket.send(rest, _SEND_FLAGS) :]
                    except BlockingIOError:
                        self._make_room()
            except OSError as error:
                with self._reading:
                    self._fail_to_write(error)
            except BaseException:
                self.fail("interrupted in the middle of a request")
                raise

    def _make_room(self) -> None:
        # The daemon stops reading from a client that leaves its replies unread.
        self._read(self.ended, self.ended, 0)
        if self.failure is None:
            writable = select.poll()
            writable.register(self._socket, select.POLLOUT)
            writable.poll(10)


class ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class ThreadTask(Generic[T]):
    def __init__(self, work: Coroutine[Any, Any, T], outlives_main: bool) -> None:
        self._outcome: Future[T] = Future()
        self._pid = os.getpid()
        threading.Thread(target=self._run, args=(work,), name="smpdc", daemon=not outlives_main).start()

    def _run(self, work: Coroutine[Any, Any, T]) -> None:
        try:
            self._outcome.set_result(run(work))
        except BaseException as error:  # noqa: BLE001 (`join` raises it)
            self._outcome.set_exception(error)

    def done(self) -> bool:
        return self._pid != os.getpid() or self._outcome.done()

    async def join(self) -> T:
        if self._pid != os.getpid():
            raise BadState("this work belongs to the parent of this process")
        return self._outcome.result()

    def cancel(self) -> None:
        pass


class Threads:
    def connect(self, path: str) -> Link:
        return ThreadLink(path)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 (no event loop runs this)

    def lock(self) -> ThreadLock:
        return ThreadLock()

    def spawn(self, work: Coroutine[Any, Any, T], *, outlives_main: bool = False) -> ThreadTask[T]:
        return ThreadTask(work, outlives_main)
