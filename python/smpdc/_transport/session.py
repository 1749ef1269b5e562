"""Requests to one domain, across lost connections."""

import math
import os
import random
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from .._errors import (
    BadState,
    Compacted,
    Disconnected,
    Error,
    Frozen,
    LimitExceeded,
    Unavailable,
    check_certain,
    from_decision,
    in_doubt,
)
from .._results import CommitKey, Receipt
from .._values import key_fields
from .address import Address
from .link import Fields, Link, Runtime

# How long the daemon may hold a waiting request. It bounds what a cancelled one leaves behind.
POLL_MS = 5_000
PAGE_ITEMS = 10_000

_OWN_NAMESPACE = ".smpdc"
# A key of our own making has the epoch of the domain's index, and is retired two epochs later.
_OWN_EPOCH_INDEXES = 1 << 20
_INDEX_FRESH_SECONDS = 1.0
_INSIST_AFTER_FAILURES = 8
_PROGRESS_SECONDS = 0.02
# Leaves the generator alone that a training run has seeded.
_jitter = random.SystemRandom().random
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Backoff:
    """Exponential, with full jitter. One failure is no sign of a crowd, so the first costs no pause."""

    __slots__ = ("_deadline", "_session", "failures")

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._deadline: float | None = None
        self.failures = 0

    def insists(self) -> bool:
        """Whether it is time to ask chains to give way."""
        return self.failures >= _INSIST_AFTER_FAILURES

    async def after_conflict(self, error: Error) -> None:
        """Pauses, or raises `error` once the attempts are used up."""
        if self.failures + 1 >= self._session.attempts:
            raise error
        await self._pause()

    async def after_outage(self, error: Error) -> None:
        """Pauses, or raises `error` once the patience is used up."""
        session = self._session
        if self._deadline is None:
            spent = session.patience if isinstance(error, Frozen) else 0
            limit = session.patience if session.opening_wait is None else session.opening_wait
            self._deadline = time.monotonic() - spent + limit
        if time.monotonic() >= self._deadline or session.is_closed:
            try:
                raise error
            finally:
                del error  # Or its traceback would refer to it, and wait for the garbage collector.
        await session.address.wait_for_start(session.runtime)
        await self._pause()

    async def _pause(self) -> None:
        if self.failures:
            await self._session.runtime.sleep(min(0.1, 0.0001 * 2 ** min(self.failures, 10)) * _jitter())
        self.failures += 1


class Background(Protocol):
    """Work that goes on after the call that started it, and that closing waits for."""

    async def finish(self) -> None: ...

    def close(self) -> None: ...


class Session:
    """Where a method takes `fence`, None stands for a fence with no role, which each link has for itself."""

    # The default is here because `__del__` may follow an interrupted `__init__`.
    _link: Link | None = None

    def __init__(
        self, runtime: Runtime, address: Address, domain: str, patience: float, attempts: int
    ) -> None:
        self.runtime = runtime
        self.address = address
        # As requests spell it: in full once it is open, so that it never comes to mean another user's.
        self.domain = domain
        self.name = domain
        self.patience = patience
        # While the domain is being opened, this is how long an outage may last.
        self.opening_wait: float | None = None
        self.attempts = attempts
        self.is_closed = False
        self.background: dict[object, Background] = {}
        self._connecting = threading.RLock()
        # For a signal handler that finds the link in the middle of a message.
        self._spare: Session | None = None
        self._children: weakref.WeakSet[Session] = weakref.WeakSet()
        self._own_epoch = 0
        self._own_epoch_until = 0.0
        self._progress_due = 0.0
        _sessions.add(self)

    def __del__(self) -> None:
        if self._link is not None and self._link.failure is None:
            self._link.abandon()

    def shorten_patience(self, seconds: float) -> None:
        self.patience = min(self.patience, seconds)
        if self._link is not None:
            self._link.patience = self.patience

    def child(self, runtime: Runtime | None = None) -> "Session":
        """Another connection, for a request that only hanging up can cancel."""
        self.check_open()
        child = Session(runtime or self.runtime, self.address, self.domain, self.patience, self.attempts)
        with self._connecting:
            self._children.add(child)
        return child

    def close(self) -> None:
        with self._connecting:
            self.is_closed = True
            children = list(self._children)
        for work in list(self.background.values()):
            work.close()
        for child in children:
            child.close()
        if self._link is not None:
            self._link.fail("the handle was closed")

    async def finish_background_work(self) -> None:
        """Waits for all of it, also through one interruption, and then raises the first failure."""
        failures = []
        for work in list(self.background.values()):
            try:
                await work.finish()
            except Error as failure:
                failures.append(failure)
            except GeneratorExit:
                raise
            except BaseException:
                for each in list(self.background.values()):
                    await each.finish()
                raise
        if failures:
            raise failures[0]

    def check_open(self) -> None:
        if self.is_closed:
            raise BadState(f"this handle of domain {self.domain} is closed")

    def link(self) -> Link:
        """The current connection, or one try at a new one."""
        link = self._link
        if link is not None and link.is_usable():
            if not link.is_interrupted():
                return link
            self._spare = self._spare or self.child()
            return self._spare.link()
        with self._connecting:
            self.check_open()
            if self._link is None or self._link is link:
                self._link = self._connect()
            return self._link

    def _connect(self) -> Link:
        try:
            return self.runtime.connect(self.address.socket, self.patience)
        except OSError as error:
            raise self.address.absence(error) from None

    async def call(self, method: str, params: Fields, *, awaits_lead: bool = True) -> Fields:
        """For a request that does no harm if it runs twice. It `awaits_lead` of a domain that another host leads."""
        backoff = Backoff(self)
        while True:
            try:
                return await self.link().send(method, params).get()
            except Unavailable as error:
                if error.leader is not None and not awaits_lead:
                    raise
                await backoff.after_outage(error)

    async def call_once(self, method: str, params: Fields) -> Fields:
        """For a request that could do harm if it ran twice. It waits for a daemon, and is never sent again."""
        await self.call("daemon.status", {})
        try:
            return await self.link().send(method, params).get()
        except Disconnected as error:
            raise Unavailable(f"{method} got no answer, and may have happened; look first: {error}") from None

    async def ask(self, method: str, **params: object) -> Fields:
        params["domain"] = self.domain
        return await self.call(method, params)

    async def ask_as_owner(self, fence: str | None, method: str, **params: object) -> Fields:
        backoff = Backoff(self)
        while True:
            try:
                link = self.link()
                params.update(domain=self.domain, fence=fence or await self.roleless_fence(link))
                return await link.send(method, params).get()
            except Unavailable as error:
                await backoff.after_outage(error)

    async def progress(self) -> None:
        self.check_open()
        if time.monotonic() >= self._progress_due:
            with suppress(Unavailable):
                await self.link().send("flow.progress", {}).get()
            self._progress_due = time.monotonic() + _PROGRESS_SECONDS

    async def roleless_fence(self, link: Link) -> str:
        reply = link.roleless_fence
        if reply is None or reply.error is not None:
            reply = link.roleless_fence = link.send("owner.acquire", {"domain": self.domain})
        fence: str = (await reply.get())["fence"]
        return fence

    async def propose(self, fence: str | None, key: CommitKey | None, proposal: Fields) -> Receipt:
        """With no `key`, it commits under a fresh one."""
        key = await self.fresh_key(fence) if key is None else key
        proposal.update(key_fields(key), domain=self.domain, fence=fence)
        roleless = () if fence else ((self, proposal),)
        decision, was_resent = await self.decide(key, "commit.propose", proposal, roleless)
        return receipt(key, decision, proposal.get("effects", ()), is_resend=was_resent)

    async def decide(
        self, key: CommitKey, method: str, request: Fields, roleless: Sequence[tuple["Session", Fields]]
    ) -> tuple[Fields, bool]:
        """Sends the same request until its key is decided, and says whether an earlier copy may have done that.

        Each of `roleless` is a part of the request, and the session whose fence with no role it needs.
        """
        backoff, was_resent = Backoff(self), False
        try:
            while True:
                reply = None
                try:
                    for session, part in roleless:
                        part["fence"] = await session.roleless_fence(session.link())
                    reply = self.link().send(method, request)
                    decision = await reply.get()
                    if decision["status"] == "unknown_decision":
                        was_resent = True
                        raise Unavailable("the domain's storage failed or did not answer")
                    for session, part in roleless if decision["status"] == "stale_owner" else ():
                        if decision.get("domain", part["domain"]) == part["domain"]:
                            session.link().roleless_fence = None
                            raise Unavailable("the domain has lost this connection's fence")
                    break
                except Unavailable as error:
                    was_resent |= reply is not None and isinstance(error, Disconnected)
                    await backoff.after_outage(error)
        except Error as error:
            if was_resent:
                raise in_doubt(key, error) from None
            raise
        check_certain(key, decision, was_resent=was_resent)
        return decision, was_resent

    async def fresh_key(self, fence: str | None) -> CommitKey:
        """A key for work that its caller did not name. Old ones are retired along the way."""
        if time.monotonic() >= self._own_epoch_until:
            epoch = (await self.ask("state.get", keys=[]))["index"] // _OWN_EPOCH_INDEXES
            if epoch > self._own_epoch and epoch >= 2:
                await self.retire_quietly(fence, _OWN_NAMESPACE, epoch - 2)
            self._own_epoch, self._own_epoch_until = epoch, time.monotonic() + _INDEX_FRESH_SECONDS
        return CommitKey(os.urandom(12).hex(), namespace=_OWN_NAMESPACE, epoch=self._own_epoch)

    async def retire_quietly(self, fence: str | None, namespace: str, through: int) -> None:
        # A stale fence, or a lack of room, is for the next commit to report.
        with suppress(BadState, LimitExceeded):
            await self.ask_as_owner(fence, "epoch.retire", namespace=namespace, through=through)

    async def snapshot(
        self, prefix: str, limit: int | None = None, **options: object
    ) -> tuple[int, list[Fields]]:
        """What is under a prefix as of one index. The `options` are those of `state.scan`."""
        backoff = Backoff(self)
        while True:
            entries: list[Fields] = []
            place: Fields = {"hold": True}
            try:
                while True:
                    wanted = math.inf if limit is None else limit - len(entries)
                    size = {"limit": min(wanted, PAGE_ITEMS), "last": wanted <= PAGE_ITEMS}
                    page = await self.ask("state.scan", prefix=prefix, **size, **options | place)
                    entries += page["entries"]
                    if not page["more"] or len(entries) == limit:
                        return page["index"], entries
                    place = {"after": entries[-1]["key"], "scan": page["scan"]}
            except Compacted as error:
                # The moment went with its connection.
                await backoff.after_conflict(error)

    def keep_up(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        """In the background until the session is closed: runs `action` this often, and after an outage."""

        async def repeat() -> None:
            while not self.is_closed:
                try:
                    link = self.link()
                    await action()
                    await link.wait(link.ended, timeout=seconds)
                except Error:
                    await self.runtime.sleep(min(seconds, 0.1))
                else:
                    # A daemon that has no room hangs up at once, again and again.
                    await self.runtime.sleep(0.01)

        self.runtime.spawn(repeat())


def receipt(key: CommitKey, decision: Fields, effects: Iterable[Fields], *, is_resend: bool) -> Receipt:
    """Raises if the decision is a refusal."""
    status = decision["status"]
    if status != "committed" and status != "already_decided":
        raise from_decision(key, decision)
    effect_keys = decision["effect_keys"]
    named = (
        dict(zip(sorted(each["name"] for each in effects), effect_keys, strict=True)) if effect_keys else {}
    )
    return Receipt(decision["index"], status != "committed" and not is_resend, decision["sums"], named)


def _forget_parent() -> None:
    for session in list(_sessions):
        session._connecting = threading.RLock()
        session.background.clear()


os.register_at_fork(after_in_child=_forget_parent)
