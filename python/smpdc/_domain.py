"""The handle that everything starts from."""

import dataclasses
import operator
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from ._chains.chain import BACKLOG, DEPTH, Chain, Event
from ._chains.steps import steps_of
from ._chains.stream import Stream
from ._checkpoints import Checkpoints, Options
from ._commits import role as _role
from ._commits import scans
from ._commits.across import Part
from ._commits.branch import Branch
from ._commits.calls import check_function
from ._commits.keys import admit, is_shown, unreserved, usable
from ._commits.role import Role
from ._commits.transact import transact
from ._errors import AlreadyExists, BadState, Error, Unavailable, from_decision
from ._flows import buffers, openmp
from ._flows import cards as _cards
from ._flows.buffers import Buffer, Mapped
from ._flows.cards import Release
from ._flows.rounds import Candidate, reconcile
from ._queues.queue import Queue
from ._results import Blob, CommitKey, Committed, Earlier, Entry, Flow, Invariant, Receipt, Tentative
from ._runs.workflows import Workflows
from ._transport.address import locate
from ._transport.link import Fields, Runtime
from ._transport.session import POLL_MS, Session
from ._values import check_positive, commit_key, convert, decode, encode, entry, key_fields, several, text

T = TypeVar("T")
Durability = Literal["volatile", "process_recoverable", "crash_durable", "replicated_durable"]
Isolation = Literal["serializable", "snapshot", "per_key", "local_atomic", "linearizable"]
Capability = Literal["compute", "reconcile", "propose", "commit", "deliver", "inspect"]
KeyStatus = Literal["committed", "aborted", "absent", "expired"]


async def _probe(session: Session) -> str | None:
    """Raises unless the domain is served, or another host leads it, which it then returns."""
    try:
        await session.call("state.get", {"domain": session.domain, "keys": []}, awaits_lead=False)
    except Unavailable as error:
        if error.leader is None:
            raise
        return error.leader
    return None


def _proposal(
    put: Mapping[str, object] | None,
    add: Mapping[str, int] | None,
    delete: Iterable[str] | None,
    expect: Mapping[str, int] | None,
    after: Iterable[str | CommitKey] | None,
) -> Fields:
    writes: list[Fields] = (
        [{"key": name, "value": encode(value)} for name, value in put.items()] if put else []
    )
    if add:
        writes += [{"key": name, "add": operator.index(amount)} for name, amount in add.items()]
    if delete is not None:
        writes += [{"key": name, "delete": True} for name in several("delete", delete)]
    for write in writes:
        write["key"] = unreserved("a key", write["key"])
    proposal: Fields = {"writes": writes}
    if expect:
        proposal["reads"] = [
            {"key": text("a key", name), "version": version} for name, version in expect.items()
        ]
    if after is not None:
        proposal["after"] = [key_fields(commit_key(earlier)) for earlier in several("after", after)]
    return proposal


class Domain(Workflows):
    """A key space with one order of commits. Its calls outlast a lost connection or a restart of the daemon."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._role: Role | None = None
        self._is_in_lead = False

    @classmethod
    async def _open(
        cls,
        runtime: Runtime,
        name: str,
        *,
        data: str | os.PathLike[str] | None,
        socket: str | os.PathLike[str] | None,
        create: bool,
        wait: float,
        patience: float,
        attempts: int,
        invariants: Iterable[Invariant] | None,
        **settings: object,
    ) -> "Domain":
        check_positive(attempts=attempts)
        if invariants is not None:
            settings["invariants"] = [dataclasses.asdict(invariant) for invariant in invariants]
        settings = {setting: value for setting, value in settings.items() if value is not None}
        address = locate(socket, data, create=create)
        session = Session(runtime, address, name, patience, attempts)
        session.opening_wait = max(wait, address.opening_seconds)
        try:
            if create:
                # With no settings stated, any will do.
                with suppress(*(() if settings else (AlreadyExists,))):
                    await session.ask("domain.create", **settings)
            session.domain = (await session.ask("domain.find"))["domain"]
            if not create:
                await _probe(session)
        except BaseException:
            session.close()
            raise
        session.opening_wait = None
        address.opened()
        return cls(session)

    @property
    def name(self) -> str:
        return self._session.name

    def __repr__(self) -> str:
        return f"Domain({self.name!r})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Waits for checkpoints that are being saved, and hangs up."""
        try:
            await self._session.finish_background_work()
        finally:
            self._session.close()

    def _fence(self) -> str | None:
        return None if self._role is None else self._role._fence

    async def _admit(self, key: str | CommitKey) -> CommitKey:
        return await admit(self._session, self._fence(), key)

    async def get(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        """The committed value of a key, made into a `type` if one is given, or `default` if it is absent."""
        stored = (await self._session.ask("state.get", keys=[text("a key", key)]))["entries"][0]["value"]
        return default if stored is None else convert(f"key {key!r}", decode(stored), type)

    async def entries(self, *keys: str) -> list[Entry]:
        """Several keys as of one moment, with the versions that `commit` can `expect`."""
        found = await self._session.ask("state.get", keys=[text("a key", key) for key in keys])
        return [entry(each) for each in found["entries"]]

    async def scan(
        self,
        prefix: str,
        *,
        limit: int | None = None,
        after: str | None = None,
        reverse: bool = False,
        type: Any = None,
    ) -> dict[str, Any]:
        """The keys under a prefix with their values, in order and as of one moment. It starts past the key `after`."""
        entries = await scans.scan(self._session, prefix, limit, after, reverse=reverse, keys_only=False)
        return {
            found["key"]: convert(f"key {found['key']!r}" if type else "", decode(found["value"]), type)
            for found in entries
        }

    async def keys(
        self, prefix: str, *, limit: int | None = None, after: str | None = None, reverse: bool = False
    ) -> list[str]:
        """As `scan`, without the values."""
        entries = await scans.scan(self._session, prefix, limit, after, reverse=reverse, keys_only=True)
        return [found["key"] for found in entries]

    async def delete_prefix(self, prefix: str) -> int:
        """Deletes the keys under a prefix, up to 4,000 in each commit, and returns their number."""
        return await scans.delete_prefix(self._session, self._fence(), prefix)

    async def watch(
        self, prefix: str, *, after: int | None = None, background: bool = False
    ) -> AsyncGenerator[Entry, None]:
        """What is under a prefix and then each change to it, for ever. With `after`, the changes since that index.

        A flow that waits here does not count as hung, unless the watch is in the `background` of other work.
        """
        prefix = text("a prefix", prefix)
        changes: list[Fields] = []
        if after is None:
            after, changes = await self._session.snapshot(prefix)
        while True:
            for change in changes:
                if is_shown(change["key"], prefix):
                    yield entry(change)
            found = await self._session.ask(
                "state.watch", prefix=prefix, after_index=after, wait_ms=POLL_MS, background=background
            )
            after, changes = found["index"], found["changes"]

    async def commit(
        self,
        key: str | CommitKey | None = None,
        *,
        put: Mapping[str, object] | None = None,
        add: Mapping[str, int] | None = None,
        delete: Iterable[str] | None = None,
        expect: Mapping[str, int] | None = None,
        after: Iterable[str | CommitKey] | None = None,
    ) -> Receipt:
        """Applies all these writes in one round trip, once for this `key`, if each key has the version `expect`ed.

        With no `key`, each call is an operation of its own.
        """
        proposal, fence = _proposal(put, add, delete, expect, after), self._fence()
        admitted = None if key is None else await self._admit(key)
        return await self._session.propose(fence, admitted, proposal)

    def part(
        self,
        *,
        put: Mapping[str, object] | None = None,
        add: Mapping[str, int] | None = None,
        delete: Iterable[str] | None = None,
        expect: Mapping[str, int] | None = None,
        after: Iterable[str | CommitKey] | None = None,
    ) -> Part:
        """What `commit` would do here, as this domain's part of a `commit_across`."""
        return Part(self._session, self._fence(), _proposal(put, add, delete, expect, after))

    @overload
    async def transact(
        self, key: str | CommitKey | None, body: Callable[[Branch], Awaitable[T]]
    ) -> Committed[T] | Earlier: ...

    @overload
    async def transact(
        self, key: str | CommitKey | None, body: Callable[[Branch], T]
    ) -> Committed[T] | Earlier: ...

    async def transact(
        self, key: str | CommitKey | None, body: Callable[[Branch], Any]
    ) -> Committed[Any] | Earlier:
        """Runs `body(branch)` and commits it, once for this `key`. If that is committed already, it does not run.

        After a conflict it runs again, so it must change nothing but its branch. Its exception commits nothing.
        """
        admitted = None if key is None else await self._admit(key)
        return await transact(self._session, self._fence(), admitted, body, is_programs=True)

    async def speculate(
        self,
        name: str,
        step: Callable[[int, Branch], object],
        *,
        steps: int | None = None,
        depth: int = DEPTH,
        backlog: int | None = BACKLOG,
        check: Callable[[Tentative[Any]], Awaitable[bool] | bool] | None = None,
        on: Callable[[Event[Any]], object] | None = None,
    ) -> int:
        """Runs `step(n, branch)` for n = 0, 1, … up to `steps` or until it returns `END`, and returns their number.

        Each sees the writes of those before it, with up to `depth` uncommitted. They commit in order, exactly
        once, each after `check` has passed it in the background. After an invalidation they run again from the
        first bad one. Under the same `name`, a chain goes on where it left off, unless it has returned `END`.
        `on` is told of each result, from the background while a step takes long.
        """
        check_function(step)
        session, fence = self._session, self._fence()
        keys = steps_of(session, fence, name)
        return await Chain(session, fence, keys, step, depth, backlog, on, steps, check).run()

    async def race(
        self,
        key: str | CommitKey,
        candidates: Iterable[Candidate],
        *,
        inputs: Iterable[str] = (),
        timeout: float = 60.0,
    ) -> Committed[dict[str, Any]] | Earlier:
        """Runs each `candidate(attempt)` on a pinned thread, and commits the first valid dict of puts, once for this `key`.

        If one of the `inputs` changes they all run again, so they must change nothing themselves.
        """
        policy: Fields = {"mode": "race"}
        return await reconcile(
            self._session, self._fence(), await self._admit(key), candidates, inputs, timeout, policy
        )

    async def agree(
        self,
        key: str | CommitKey,
        candidates: Iterable[Candidate],
        *,
        needed: int = 2,
        inputs: Iterable[str] = (),
        timeout: float = 60.0,
        absolute: float = 0.0,
        relative: float = 0.0,
        elements: Literal["f32", "f64"] | None = None,
    ) -> Committed[dict[str, Any]] | Earlier:
        """As `race`, but commits only what `needed` candidates agree on.

        Numbers may differ by `absolute`, plus `relative` times the smaller. `elements` reads bytes as numbers too.
        """
        policy: Fields = {"mode": "corroborate", "needed": needed}
        if absolute or relative:
            policy["tolerance"] = {"absolute": absolute, "relative": relative, "elements": elements}
        return await reconcile(
            self._session, self._fence(), await self._admit(key), candidates, inputs, timeout, policy
        )

    def branch(self, *parents: str) -> Branch:
        """A branch to commit or abort by hand, on top of those whose ids `Branch.prepare` gave."""
        return Branch(self._session, self._fence(), parents, tentative=False, is_programs=True)

    def stream(self, name: str, *, tentative: bool = False) -> Stream:
        """What branches `emit` under this name. With `tentative`, items show before they are committed."""
        return Stream(self._session, self._fence, name, tentative)

    def queue(self, name: str) -> Queue:
        return Queue(self._session, self._fence, name)

    def checkpoints(self, name: str = "main", **options: Unpack[Options]) -> Checkpoints:
        """A series, in which a checkpoint exists once all `ranks` have saved its step. `torch.distributed` gives those.

        The latest `keep` stay, or all with None, and also the `keep_best` by a `metric`. By default those are what the
        series was last told, or else 3 and none. The `metric` is "loss" at first, and `mode="max"` prefers high values.

        `rank` and `ranks` replace those of `torch.distributed`. On another number of ranks, `per_rank="reset"` starts
        each rank's own state afresh, where "refuse" raises. With `on_failure="continue"` a failed save is logged and
        added to `failures`. A `mirror` is a folder or a URL to copy checkpoints to, with fsspec's `mirror_options`.
        """
        return Checkpoints(self._session, self._fence, name, **options)

    @asynccontextmanager
    async def lead(
        self, role: str, *, ttl: float = 30.0, timeout: float | None = None, takeover: bool = False
    ) -> AsyncIterator[Role]:
        """Waits for a role and holds it. Meanwhile all commits of this handle fail once another has taken over.

        A standby takes over as soon as this process dies, or `ttl` seconds after it freezes.
        """
        check_positive(ttl=ttl)
        if self._is_in_lead:
            raise BadState("a handle leads in one role at a time; open the domain again for another")
        self._is_in_lead = True
        try:
            held = self._role = await _role.acquire(self._session, role, ttl, timeout, takeover)
            try:
                yield held
            except BaseException as error:
                # A program that is told to stop often saves and then exits. Only its own error hides a failed save.
                with suppress(*((Error,) if isinstance(error, Exception) else ())):
                    await self._session.finish_background_work()
                raise
            else:
                await self._session.finish_background_work()
            finally:
                await held._release()
                # A deposed leader's other threads must not slip their commits in as nobody's.
                if not held.lost:
                    self._role = None
        finally:
            self._is_in_lead = False

    async def query(self, key: str | CommitKey) -> KeyStatus:
        """What has become of a commit key. `absent` only means not yet."""
        status: KeyStatus = (await self._session.ask("commit.query", **key_fields(commit_key(key))))["status"]
        return status

    async def abort(self, key: str | CommitKey) -> KeyStatus:
        """Closes a commit key for good unless it is decided, and says what has become of it."""
        key = usable(key)
        request = {**key_fields(key), "domain": self._session.domain, "fence": self._fence()}
        roleless = () if request["fence"] else ((self._session, request),)
        found, _ = await self._session.decide(key, "commit.abort", request, roleless)
        if "retry" in found:
            raise from_decision(key, found)
        status: KeyStatus = found["status"]
        return status

    async def retire(self, namespace: str, through: int) -> None:
        """Frees the decisions of a namespace's epochs up to and including `through`. Their keys never run again."""
        namespace = unreserved("a namespace", namespace)
        await self._session.ask_as_owner(self._fence(), "epoch.retire", namespace=namespace, through=through)

    async def buffer(self, size: int) -> Buffer:
        """Leases `size` zeroed bytes, which `store` takes without a copy."""
        return await buffers.lease(self._session, size)

    async def store(self, content: Buffer | bytes | bytearray | memoryview, size: int | None = None) -> Blob:
        """Makes the first `size` bytes a durable blob. It lasts for as long as a commit's value names it."""
        return await buffers.store(self._session, content, size)

    async def load(self, blob: Blob, *, verify: bool = True) -> Mapped:
        """Maps a blob, after checking it against its digest. Writing to the mapping does not change the blob."""
        return await buffers.load(self._session, blob, verify)

    async def pin(
        self,
        flow: str,
        *,
        cores: int | None = None,
        exclusive: bool = False,
        near: str | None = None,
        gpu: str | None = None,
        takeover: bool = False,
        cards: str | os.PathLike[str] | None = None,
    ) -> Flow:
        """Gives this process its own `cores`, by default one, until it ends, close to the flow `near` or to a `gpu`.

        `cards` is a folder of signed cards. They give the cores and the GPU, and its commits carry their fingerprint.
        """
        texts = None if cards is None else _cards.texts(cards)
        wishes = {"cores": cores, "exclusive": exclusive, "near": near, "gpu": gpu, "takeover": takeover}
        with openmp.kept_within_flow():
            given = await self._session.call("flow.register", {"flow": flow, "cards": texts, **wishes})
        cpus, nodes, admitted = tuple(given["cpus"]), tuple(given["numa_nodes"]), given.get("cards", {})
        fingerprint, settings = admitted.get("fingerprint"), admitted.get("settings", {})
        return Flow(given["flow"], cpus, nodes, given["shared"], fingerprint, settings)

    async def progress(self) -> None:
        """Says that this flow is getting on, so that its `hang_after` starts anew, as it does with each commit.

        It is cheap enough for any loop, and does not fail if the daemon is away.
        """
        await self._session.progress()

    async def unpin(self, flow: str) -> None:
        await self._session.call_once("flow.release", {"flow": flow})

    async def report(
        self,
        release: str,
        requests: int,
        *,
        errors: int = 0,
        latencies: Iterable[float] = (),
        delta_offon: float | None = None,
        fingerprint: str | None = None,
    ) -> Release:
        """Tells a release, once, of the `requests` since the last report, and returns it as it is afterwards.

        It counts if this process's cards, or those of `fingerprint`, are the canary. `latencies` are in seconds.
        """
        info = await self._session.ask_as_owner(
            self._fence(),
            "release.report",
            release=release,
            op=os.urandom(12).hex(),
            fingerprint=fingerprint,
            requests=operator.index(requests),
            errors=operator.index(errors),
            latencies_ms=_cards.milliseconds(latencies),
            delta_offon=_cards.finite(delta_offon),
        )
        return _cards.release(info)

    async def release(self, name: str) -> Release:
        """What is in each channel of a release."""
        return _cards.release(await self._session.ask("release.status", release=name))

    async def grant(self, uid: int, *capabilities: Capability, targets: Iterable[str] | None = None) -> None:
        """Replaces what another user may do here. `targets` limits the queues that they may work on."""
        targets = None if targets is None else several("targets", targets)
        await self._session.ask("domain.grant", uid=uid, capabilities=capabilities, targets=targets)

    async def leader(self) -> str | None:
        """The host that leads this replicated domain. None while none is known, and for a local domain."""
        page: Fields = {"domains": [{"domain": None}], "more": True}
        while page["more"]:
            page = await self._session.call("domain.list", {"after": page["domains"][-1]["domain"]})
            for info in page["domains"]:
                if f"{info['creator']}/{info['domain'].rpartition('/')[2]}" == self._session.domain:
                    host: str | None = info.get("leader")
                    return host
        # A daemon that only follows lists a domain for its creator alone.
        return await _probe(self._session)

    async def destroy(self) -> None:
        """Deletes the domain and all that is in it."""
        await self._session.call_once("domain.delete", {"domain": self._session.domain})

    async def call(self, method: str, /, **params: object) -> dict[str, Any]:
        """Sends any request of the protocol as it stands, once."""
        return await self._session.link().send(method, params).get()
