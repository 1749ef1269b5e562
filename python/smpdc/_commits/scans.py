"""Scans of a program's own keys."""

from .._transport.link import Fields
from .._transport.session import Session
from .._values import check_positive, text
from .keys import is_shown, unreserved

# With the longest keys, a commit of this many deletes still fits a request.
DELETES_MAX = 4000


async def scan(
    session: Session, prefix: str, limit: int | None, after: str | None, *, reverse: bool, keys_only: bool
) -> list[Fields]:
    check_positive(limit=limit)
    prefix, wanted = text("a prefix", prefix), limit
    after = None if after is None else text("a key", after)
    while True:
        _, entries = await session.snapshot(prefix, wanted, after=after, reverse=reverse, keys_only=keys_only)
        shown = [entry for entry in entries if is_shown(entry["key"], prefix)]
        if limit is None or wanted is None or len(entries) < wanted or len(shown) >= limit:
            return shown[:limit]
        wanted *= 4  # The package's own keys have taken places.


async def delete_prefix(session: Session, fence: str | None, prefix: str) -> int:
    prefix, count, after = unreserved("a prefix", prefix), 0, None
    while entries := await scan(session, prefix, DELETES_MAX, after, reverse=False, keys_only=True):
        writes = [{"key": entry["key"], "delete": True} for entry in entries]
        await session.propose(fence, None, {"writes": writes})
        count, after = count + len(entries), entries[-1]["key"]
    return count
