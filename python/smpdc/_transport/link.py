"""One connection, and what the rest of the package needs from threads or from asyncio.

Everything above this file is written once, as coroutines. With the runtime of `threads` they block instead of
suspending, and so run to their end without an event loop.
"""

import abc
import array
import copy
import inspect
import itertools
import json
import os
import socket
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Protocol, TypeVar

import msgspec

from .._errors import Disconnected, Error, Frozen, LimitExceeded, from_reply
from .paths import connect
from .probe import Probe

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Fields = dict[str, Any]

_REQUEST_BYTES_MAX = 8 << 20
# A busy machine can keep a sound daemon from answering for a moment.
_SILENCE_SECONDS_MIN = 1.0
# Into how many beats the patience is divided. A probe is sent after the first, and has the rest to be answered.
_BEATS = 5
INTERRUPTED = "a signal handler cannot use a connection in the middle of a message"
_RECEIVE_BYTES = 64 << 10
_ANCILLARY_BYTES = socket.CMSG_SPACE(64)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_DESCRIPTOR_DROPPED = int(socket.MSG_CTRUNC)

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Descriptor:
    """Closes with its last reference, so that an abandoned reply leaks nothing."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False


class Reply:
    """The answer to a request, which may be yet to come."""

    __slots__ = ("done", "error", "link", "listeners", "method", "result")

    def __init__(self, link: "Link", method: str) -> None:
        self.link = link
        self.method = method
        self.done = False
        self.result: Fields = {}
        self.error: Error | None = None
        self.listeners: list[Callable[[], None]] = []

    async def get(self) -> Fields:
        if not self.done:
            await self.link.wait(self)
        if self.error is not None:
            # Its traceback would refer to this reply, and leave every caller's variables to the garbage collector.
            raise copy.copy(self.error)
        return self.result

    def undo(self, method: str, field: str, **params: object) -> None:
        """Gives back what the result names in `field`, for a caller that was cancelled before it saw that."""

        def give_back() -> None:
            if self.error is None:
                self.link.defer(method, {field: self.result[field], **params})
                self.result = {field: self.result[field]}

        self.listeners.append(give_back)
        if self.done:
            give_back()

    def finish(self) -> None:
        self.done = True
        for listener in self.listeners:
            listener()


class Link(abc.ABC):
    """Matches replies to requests by id. Once it has failed it stays so."""

    def __init__(self, path: str, patience: float) -> None:
        self.patience = patience
        self.failure: str | None = None
        self._failure_kind = Disconnected
        self._path = path
        self._probe: weakref.ref[Probe] | None = None
        self.ended = Reply(self, "")
        self.roleless_fence: Reply | None = None
        self._ids = itertools.count(1)
        self._pending = {0: self.ended}
        self._deferred: deque[tuple[str, Fields]] = deque()
        self._unread = bytearray()
        # Each is for the next reply that announces one. None stands for one that this process had no room for.
        self._descriptors: deque[Descriptor | None] = deque()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        _links.add(self)
        weakref.finalize(self, self._socket.close).atexit = False
        connect(self._socket, path)
        # A daemon that turns us away has left its reason to be read.
        with suppress(BrokenPipeError):
            self._socket.send(b"SMP1", socket.MSG_NOSIGNAL)

    async def wait(self, reply: Reply, other: Reply | None = None, timeout: float | None = None) -> None:
        """Returns once either reply is done, or the time is up. With no `timeout` it may raise `Frozen`.

        That leaves the request as a cancellation does. The link stays, and with it what it holds in the daemon.
        """
        other, pulse = other or reply, None
        while True:
            await self._wait(reply, other, self._beat() if timeout is None else timeout)
            if reply.done or other.done or timeout is not None:
                return
            next(pulse := pulse or self._pulse())

    @abc.abstractmethod
    async def _wait(self, reply: Reply, other: Reply, seconds: float) -> None: ...

    @abc.abstractmethod
    async def catch_up(self) -> None:
        """Takes in the replies that are here, for a caller that has no reason to wait."""

    def _beat(self) -> float:
        return max(self.patience, _SILENCE_SECONDS_MIN) / _BEATS

    def _pulse(self) -> Iterator[None]:
        """To be advanced after each beat of waiting. All waiters share a probe."""
        while True:
            probe = None if self._probe is None else self._probe()
            if probe is None or not probe.is_open():
                probe = Probe(self._path)
                self._probe = weakref.ref(probe)
            for _ in range(_BEATS - 1):
                yield
                if not probe.is_unanswered():
                    break
            else:
                seconds = _BEATS * self._beat()
                raise Frozen(
                    f"the daemon at {self._path} is frozen: it has answered nothing for {seconds:g} s"
                )

    @abc.abstractmethod
    def _write(self, data: bytes) -> None: ...

    def is_usable(self) -> bool:
        return self.failure is None

    def is_interrupted(self) -> bool:
        """Whether this is a signal handler, and what it interrupted is in the middle of changing the link."""
        return False

    def send(self, method: str, params: Fields) -> Reply:
        if self.is_interrupted():
            reply = Reply(self, method)
            reply.error, reply.done = Disconnected(INTERRUPTED), True
            return reply
        if self._deferred:
            self.send_deferred()
        return self._send(method, params)

    def send_deferred(self) -> None:
        with suppress(IndexError):
            while not self.is_interrupted():
                self._send(*self._deferred.popleft())

    def defer(self, method: str, params: Fields) -> None:
        """Sends a request along with the next one. It takes no lock, and so is safe in a finalizer."""
        self._deferred.append((method, params))

    def _send(self, method: str, params: Fields) -> Reply:
        number = next(self._ids)
        message = _encode({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        if len(message) > _REQUEST_BYTES_MAX:
            raise LimitExceeded(
                f"a request of {len(message)} bytes is over the limit of {_REQUEST_BYTES_MAX}; "
                "split it, or store large values as blobs"
            )
        reply = self._pending[number] = Reply(self, method)
        if self.failure is None:
            self._write(len(message).to_bytes(4, "big") + message)
        else:
            self._fail_pending()
        return reply

    def _receive(self) -> bool:
        """Takes in what has arrived, and says whether there was any."""
        try:
            data, ancillary, flags, _ = self._socket.recvmsg(_RECEIVE_BYTES, _ANCILLARY_BYTES, _RECEIVE_FLAGS)
            for _, _, numbers in ancillary:
                self._descriptors.extend(map(Descriptor, array.array("i", numbers)))
            if flags & _DESCRIPTOR_DROPPED:
                self._descriptors.append(None)
            if not data:
                raise ConnectionError("the daemon closed the connection")
            self._unread += data
            self._dispatch()
            return True
        except BlockingIOError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self.fail(str(error))
            if isinstance(error, TimeoutError):
                raise  # An alarm's handler raised it, since this socket has no timeout.
        except BaseException:
            self.fail("interrupted in the middle of a reply")
            raise
        return False

    def _dispatch(self) -> None:
        unread = self._unread
        while len(unread) >= 4:
            # A daemon with no room says so in JSON. No length starts with that byte.
            if unread[0] == ord("{"):
                raise ConnectionError(json.loads(unread)["error"]["message"])
            end = 4 + int.from_bytes(unread[:4], "big")
            if len(unread) < end:
                return
            message = _decode(unread[4:end])
            del unread[:end]
            if message["id"] is None:
                raise ConnectionError(message["error"]["message"])
            if self._descriptors and "descriptors" in message.get("result", ()):
                message["result"]["descriptor"] = self._descriptors.popleft()
            reply = self._pending.get(message["id"])
            if reply is not None:
                self._fill(reply, message)
                reply.finish()
                self._pending.pop(message["id"], None)

    def _fill(self, reply: Reply, message: Fields) -> None:
        if "error" in message:
            reply.error = from_reply(message["error"])
            return
        reply.result = message["result"]
        if "descriptors" in reply.result and reply.result.get("descriptor") is None:
            reply.error = LimitExceeded("this process has no descriptor left; raise `ulimit -n`")

    def _fail_to_write(self, error: OSError) -> None:
        """Replies that came before the end still count."""
        while self._receive():
            pass
        self.fail(str(error))

    def fail(self, cause: str, kind: type[Disconnected] = Disconnected) -> None:
        if self.failure is None:
            self._failure_kind, self.failure = kind, cause
            self._fail_pending()
            self._hang_up()

    def abandon(self) -> None:
        """Hangs up for a finalizer, which may run in any thread."""
        self.fail("the handle was dropped")

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _fail_pending(self) -> None:
        with suppress(KeyError):
            while True:
                _, reply = self._pending.popitem()
                if not reply.done:
                    reply.error = self._failure_kind(self.failure)
                    reply.finish()

    def _disown(self) -> None:
        """In a forked child: leaves the parent's connection, and its event loop, as they are."""
        self.failure = self.failure or "the connection belongs to the parent of this process"
        self._socket.close()
        for reply in self._pending.values():
            reply.listeners.clear()
        self._fail_pending()


def _disown_links() -> None:
    # A data loader's worker that kept the socket open would keep its dead parent's role held.
    for link in list(_links):
        link._disown()


os.register_at_fork(after_in_child=_disown_links)


class Task(Protocol[T_co]):
    """Work in the background."""

    def done(self) -> bool: ...

    async def join(self) -> T_co: ...

    def cancel(self) -> None:
        """Nobody wants the result. A thread runs on regardless."""


class Completion:
    """Says that a thread has ended, to a thread or an event loop. Waiting for it holds nothing that it needs."""

    def __init__(self) -> None:
        self.is_set = False
        self._listeners: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        with suppress(IndexError):
            while True:
                self._listeners.pop()()

    def then(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)
        if self.is_set:
            self.set()


class Runtime(Protocol):
    # Whether other work of the same thread runs during a wait.
    suspends: bool

    def connect(self, path: str, patience: float) -> Link: ...

    async def sleep(self, seconds: float) -> None: ...

    def lock(self) -> AbstractAsyncContextManager[object]: ...

    def spawn(self, work: Coroutine[Any, Any, T]) -> Task[T]: ...

    async def wait_for(self, completion: Completion, timeout: float | None = None) -> bool:
        """Says whether it was set in time."""


async def resolve(result: Awaitable[T] | T) -> T:
    """What a user's function returned, whether or not it is `async`."""
    return await result if inspect.isawaitable(result) else result
