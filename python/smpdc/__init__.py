"""The client of smpdc, which commits each result exactly once. Start with `open`, or `smpdc.aio` for asyncio."""

from ._blocking import Branch, Checkpoints, Domain, Queue, Stream, open
from ._buffers import Buffer, Mapped
from ._chain import Event
from ._errors import AlreadyExists, BadState, Compacted, Conflict, Denied, Error, Expired, Held, InDoubt, Invalid, KeyUsed, LimitExceeded, MissingDependencies, NotCommitted, NotFound, Rejected, ResourceDenied, StaleOwner, Unavailable
from ._results import END, Blob, CommitKey, Committed, Earlier, End, Entry, Flow, Invariant, Job, Receipt, Tentative, Withdrawn
from ._role import Role

__version__ = "0.1.0"
__all__ = ['END', 'AlreadyExists', 'BadState', 'Blob', 'Branch', 'Buffer', 'Checkpoints', 'CommitKey', 'Committed', 'Compacted', 'Conflict', 'Denied', 'Domain', 'Earlier', 'End', 'Entry', 'Error', 'Event', 'Expired', 'Flow', 'Held', 'InDoubt', 'Invalid', 'Invariant', 'Job', 'KeyUsed', 'LimitExceeded', 'Mapped', 'MissingDependencies', 'NotCommitted', 'NotFound', 'Queue', 'Receipt', 'Rejected', 'ResourceDenied', 'Role', 'StaleOwner', 'Stream', 'Tentative', 'Unavailable', 'Withdrawn', 'open']
