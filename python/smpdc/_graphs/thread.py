"""The keys of one of LangGraph's threads: records, and the pieces that their values share.

A writer leaves out the pieces that it knows to be stored. Whoever deletes pieces rewrites the key `era`, on which every
such write is guarded, and is itself guarded on `writes`, which every write adds to. A piece is `pieces/THREAD/DIGEST` under
`.smpdc/langgraph/`, by the first 16 bytes of its SHA-256.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from .._commits.scans import DELETES_MAX
from .._errors import Conflict
from .._transport.link import Fields
from .._transport.session import Backoff, Session
from .._transport.threads import run
from .._values import segment
from .pieces import Tree, all_digests

PREFIX = ".smpdc/langgraph/"
_COMMIT_BYTES_MAX = 4 << 20
_KEYS_A_READ = 256


def path(*parts: object) -> str:
    return "".join(f"{segment(str(part))}/" for part in parts)


class Thread:
    """Records are lists that start with the trees of their values. They are named by a kind and a path."""

    def __init__(self, session: Session, fence: Callable[[], str | None], id: str) -> None:
        self._session = session
        self._fence = fence
        self._path = path(id)
        self._era_key, self._writes_key = self.key("era"), self.key("writes")
        # The version of `era`, and pieces that were stored in it. The two are replaced together.
        self._known: tuple[int, dict[bytes, bytes]] = (0, {})
        self.cached_bytes = 0

    def key(self, kind: str, rest: str = "") -> str:
        return f"{PREFIX}{kind}/{self._path}{rest}"

    def scan(self, kind: str, rest: str = "", limit: int | None = None, **options: object) -> dict[str, Any]:
        _, entries = run(self._session.snapshot(self.key(kind, rest), limit, **options))
        return {entry["key"]: entry["value"] and msgspec.msgpack.decode(entry["value"]) for entry in entries}

    def get(self, keys: list[str]) -> list[Any]:
        return [entry["value"] and msgspec.msgpack.decode(entry["value"]) for entry in self._entries(keys)]

    def _entries(self, keys: list[str]) -> Iterator[Fields]:
        for start in range(0, len(keys), _KEYS_A_READ):
            yield from run(self._session.ask("state.get", keys=keys[start : start + _KEYS_A_READ]))["entries"]

    def fetch(self, digests: list[bytes]) -> list[bytes]:
        """It raises `Conflict` if one has been deleted since its record was read."""
        _, known = self._known
        missing = [digest for digest in dict.fromkeys(digests) if digest not in known]
        if not missing:
            return [known[digest] for digest in digests]
        now, *entries = self._entries(
            [self._era_key, *(self.key("pieces", digest.hex()) for digest in missing)]
        )
        fetched = {digest: entry["value"] for digest, entry in zip(missing, entries, strict=True)}
        if None in fetched.values():
            raise Conflict("a checkpoint was deleted while it was being read")
        self._remember(now["version"], fetched)
        return [fetched.get(digest) or known[digest] for digest in digests]

    def _remember(self, era: int, pieces: dict[bytes, bytes]) -> None:
        known = self._known
        if known[0] != era:
            known = self._known = (era, {})
            self.cached_bytes = 0
        known[1].update(pieces)
        self.cached_bytes += sum(map(len, pieces.values()))

    def retrying(self, attempt: Callable[[], Any]) -> Any:
        backoff = Backoff(self._session)
        while True:
            try:
                return attempt()
            except Conflict as error:
                run(backoff.after_conflict(error))

    def write(self, records: Mapping[str, Any], pieces: dict[bytes, bytes], once: Iterable[str] = ()) -> None:
        """In order, after their pieces, and in one commit unless they are large. Those that are `once` keep any earlier value."""
        encoded, guarded = {key: msgspec.msgpack.encode(record) for key, record in records.items()}, set(once)

        def attempt() -> None:
            era, known = self._known
            new = (
                {digest: piece for digest, piece in pieces.items() if digest not in known} if era else pieces
            )
            try:
                for page in _pages(
                    {self.key("pieces", digest.hex()): piece for digest, piece in new.items()} | encoded
                ):
                    writes: list[Fields] = [{"key": key, "value": value} for key, value in page.items()]
                    writes += [
                        {"key": self._writes_key, "add": 1},
                        *([] if era else [{"key": self._era_key, "value": 0}]),
                    ]
                    index = self._commit(
                        writes, {self._era_key: era} | dict.fromkeys(guarded & page.keys(), 0)
                    )
                    era = era or index
            except Conflict:
                now, *present = self._entries([self._era_key, *guarded])
                self._remember(now["version"], {})
                for entry in present:
                    if entry["version"]:
                        encoded.pop(entry["key"], None)
                raise
            self._remember(era, new)

        self.retrying(attempt)

    def _commit(self, writes: list[Fields], reads: dict[str, int]) -> int:
        guards = [{"key": key, "version": version} for key, version in reads.items()]
        return run(self._session.propose(self._fence(), None, {"writes": writes, "reads": guards})).index

    def collect(self, choose: Callable[[], tuple[list[str], list[Tree]]]) -> None:
        """`choose` gives the records to delete, in order, and the trees of all the others. Unused pieces go too."""

        def attempt() -> None:
            (written,) = self._entries([self._writes_key])
            doomed, trees = choose()
            used = {
                self.key("pieces", digest.hex()) for tree in trees for digest in all_digests(tree, self.fetch)
            }
            doomed += [key for key in self.scan("pieces", keys_only=True) if key not in used]
            for start in range(0, len(doomed), DELETES_MAX):
                writes: list[Fields] = [
                    {"key": key, "delete": True} for key in doomed[start : start + DELETES_MAX]
                ]
                if trees or start + DELETES_MAX < len(doomed):
                    writes.append({"key": self._era_key, "value": 0})
                else:
                    writes += [{"key": key, "delete": True} for key in (self._era_key, self._writes_key)]
                self._commit(writes, {self._writes_key: written["version"]})

        self.retrying(attempt)


def _pages(writes: dict[str, bytes]) -> Iterator[dict[str, bytes]]:
    page: dict[str, bytes] = {}
    size = 0
    for key, value in writes.items():
        if size >= _COMMIT_BYTES_MAX or len(page) == DELETES_MAX:
            yield page
            page, size = {}, 0
        page[key] = value
        size += 2 * len(key) + len(value)
    if page:
        yield page
