"""A run's keys, under `.smpdc/runs/`, and the commits that change them.

    heads/ID/                       its workflow, status and times, and `job`: the index of the commit whose effect
                                    hands it to a worker, 0 for none, or null for the commit that wrote the head
    data/ID/owner                   the claim of its worker, whose commits are guarded on this key's version
    data/ID/input, outcome          a `value` as plain JSON with the `shape` that gives it its types, or an `error`
    data/ID/steps/PLACE             the same, with the step's kind, name, digest, status and times
    data/ID/signals/NAME/NUMBER     a signal that is not yet taken
    data/ID/children/ID             a child's outcome, or 0 until it has one
    data/ID/inbox                   a count that every signal, child's end and cancellation adds to
    data/ID/blobs/DIGEST            a blob that a value names
    expiry/TIME/ID                  the id of a run that can then be deleted

In a part of a key, `%` is spelt `%25` and `/` is spelt `%2F`. A record is JSON, or a blob of that. A run starts under
the commit key of its id in the namespace `.smpdc/runs`, and its effects have the target `smpdc-run.WORKFLOW`.

A run that waits has settled its effect and added a delayed one for its timeout, in a commit that is guarded on its
inbox. A signal's commit adds one that is due now, and is guarded on the head. So no wake-up is lost.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from .._errors import Conflict, Error, Invalid, Rejected, ResourceDenied
from .._flows import buffers
from .._results import Blob, CommitKey
from .._transport.link import Fields
from .._transport.session import Backoff, Session
from .._values import SECONDS_MAX, segment, text

T = TypeVar("T")

TARGET_PREFIX = "smpdc-run."
HEADS_PREFIX = ".smpdc/runs/heads/"
EXPIRY_PREFIX = ".smpdc/runs/expiry/"
FINISHED = ("done", "failed", "cancelled")
# A larger record becomes a blob, and so takes none of the daemon's memory.
_INLINE_BYTES_MAX = 64 << 10
_NAME_BYTES_MAX = 128


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def check_id(what: str, name: str) -> str:
    if not 0 < len((name := text(what, name)).encode()) <= _NAME_BYTES_MAX:
        raise Invalid(f"{what} must have 1 to {_NAME_BYTES_MAX} bytes, not {name!r}")
    return name


def head_key(id: str) -> str:
    return f"{HEADS_PREFIX}{segment(id)}/"


def data_key(id: str, part: str = "") -> str:
    return f".smpdc/runs/data/{segment(id)}/{part}"


def child_key(parent: str, child: str) -> str:
    return data_key(parent, f"children/{segment(child)}")


def expiry_key(id: str, unix_ms: int) -> str:
    return f"{EXPIRY_PREFIX}{unix_ms:015}/{segment(id)}"


def record_writes(id: str, key: str, record: Fields) -> dict[str, Any]:
    """By key. A record that must become a blob stays bytes until `store_large` has it."""
    encoded = msgspec.json.encode(record)
    writes: dict[str, Any] = {
        key: encoded if len(encoded) > _INLINE_BYTES_MAX else {"json": encoded.decode()}
    }
    for digest in record.get("blobs", ()):
        writes[data_key(id, f"blobs/{digest}")] = {"blob": digest}
    return writes


def spelt(writes: dict[str, Any]) -> list[Fields]:
    """As the protocol has them. None deletes."""
    return [
        {"key": key, "delete": True} if value is None else {"key": key, "value": value}
        for key, value in writes.items()
    ]


async def store_large(session: Session, writes: dict[str, Any]) -> list[Fields]:
    large = {key: value for key, value in writes.items() if type(value) is bytes}
    blobs = {
        key: {"blob": (await buffers.store(session, value, None)).digest} for key, value in large.items()
    }
    return spelt(writes | blobs)


async def read_record(session: Session, stored: Any) -> Any:
    """Whatever is no record comes back as it is."""
    if not isinstance(stored, dict):
        return stored
    if "json" in stored:
        return msgspec.json.decode(stored["json"])
    with await buffers.load(session, Blob(stored["blob"]), verify=True) as mapped:
        return msgspec.json.decode(mapped.memory)


def head_of(entry: Fields) -> Fields | None:
    """With the index of the commit that has its job, or 0."""
    if entry["value"] is None:
        return None
    head: Fields = msgspec.json.decode(entry["value"]["json"])
    return head if head["job"] is not None else head | {"job": entry["version"]}


class Change:
    """A commit that holds only if all that was read for it is unchanged."""

    def __init__(self, session: Session, fence: str | None) -> None:
        self.session = session
        self.fence = fence
        self.reads: dict[str, int] = {}
        self.writes: dict[str, Any] = {}
        self.settles: list[str] = []
        self._counted: set[str] = set()
        self._effects: list[Fields] = []
        self._stale_jobs: list[int] = []

    async def read(self, *keys: str) -> list[Fields]:
        entries: list[Fields] = (await self.session.ask("state.get", keys=keys))["entries"]
        self.reads.update((entry["key"], entry["version"]) for entry in entries)
        return entries

    async def head(self, id: str) -> Fields | None:
        return head_of((await self.read(head_key(id)))[0])

    def put(self, id: str, key: str, record: Fields) -> None:
        self.writes |= record_writes(id, key, record)

    def set_status(self, head: Fields, status: str, *, due: float | None = None, **fields: object) -> None:
        """Leaves the run with no worker. One gets it in `due` seconds, if that is given. A commit has one such job."""
        id, job = head["id"], 0 if due is None else None
        if due is not None:
            effect = {"name": "run", "target": TARGET_PREFIX + head["workflow"], "payload": id}
            self._effects.append({**effect, "delay_ms": round(min(max(due, 0), SECONDS_MAX) * 1000)})
        if head["job"]:
            self._stale_jobs.append(head["job"])
        head = head | {"status": status, "job": job, "parked": False, "detail": None, "progressed": 0}
        if status in FINISHED:
            head["expires_ms"] = now_ms() + head["keep_ms"]
            self.writes[expiry_key(id, head["expires_ms"])] = id
        self.put(id, head_key(id), head | {"updated_ms": now_ms()} | fields)
        self.writes[data_key(id, "owner")] = None

    def ring(self, id: str) -> None:
        """Has a worker that waits with the run look again."""
        self._counted.add(data_key(id, "inbox"))

    def notify(self, head: Fields) -> None:
        """Has the run look again at what it waits for."""
        self.ring(head["id"])
        if head["parked"] and head["status"] == "waiting":
            self.set_status(head, "pending", due=0)

    async def finish(self, head: Fields, outcome: Fields, **fields: Any) -> None:
        id = head["id"]
        if head["parent"] is not None and (parent := await self.head(head["parent"])):
            self.put(parent["id"], child_key(parent["id"], id), outcome)
            self.notify(parent)
        self.put(id, data_key(id, "outcome"), outcome)
        self.set_status(head, outcome["status"], **fields)

    async def commit(self, key: CommitKey | None = None) -> int:
        """Returns its index. It waits for room for as long as the patience."""
        session, backoff = self.session, None
        while True:
            writes = await store_large(session, self.writes)
            proposal: Fields = {
                "reads": [{"key": key, "version": version} for key, version in self.reads.items()],
                "writes": writes + [{"key": key, "add": 1} for key in self._counted],
                "effects": self._effects,
                "settles": self.settles,
            }
            try:
                done = await session.propose(self.fence, key, proposal)
                break
            except (ResourceDenied, Rejected) as error:
                # A restart takes a blob that no commit has named yet.
                has_lost_blob = (error.decision or {}).get("reason") == "blob" and bytes in map(
                    type, self.writes.values()
                )
                if isinstance(error, Rejected) and not has_lost_blob:
                    raise
                await (backoff := backoff or Backoff(session)).after_outage(error)
        for index in self._stale_jobs:
            with suppress(Error):  # A worker drops one that is left.
                await session.ask("effect.cancel", index=index)
        return done.index


async def retrying(session: Session, attempt: Callable[[], Awaitable[T]]) -> T:
    backoff = Backoff(session)
    while True:
        try:
            return await attempt()
        except Conflict as error:
            await backoff.after_conflict(error)
