"""smpdc for asyncio. Results and exceptions are those of `smpdc`, and a function passed in may be `async`."""

import os
from collections.abc import Iterable

from ._chains.stream import Stream
from ._checkpoints import Checkpoints
from ._commits.across import commit_across
from ._commits.branch import Branch
from ._domain import Domain, Durability, Isolation
from ._queues.queue import Queue
from ._results import Invariant
from ._runs.control import Handle
from ._runs.run import Child, Run
from ._transport.loop import Loop

__all__ = [
    "Branch",
    "Checkpoints",
    "Child",
    "Domain",
    "Handle",
    "Queue",
    "Run",
    "Stream",
    "commit_across",
    "open",
]


async def open(
    name: str,
    *,
    data: str | os.PathLike[str] | None = None,
    socket: str | os.PathLike[str] | None = None,
    create: bool = True,
    durability: Durability | None = None,
    isolation: Isolation | None = None,
    single_owner: bool | None = None,
    invariants: Iterable[Invariant] | None = None,
    wait: float = 0.0,
    patience: float = 30.0,
    attempts: int = 100,
) -> Domain:
    """As `smpdc.open`. The handle serves any number of tasks, on one event loop at a time."""
    return await Domain._open(
        Loop(),
        name,
        data=data,
        socket=socket,
        create=create,
        wait=wait,
        patience=patience,
        attempts=attempts,
        invariants=invariants,
        durability=durability,
        isolation=isolation,
        single_owner=single_owner,
    )
