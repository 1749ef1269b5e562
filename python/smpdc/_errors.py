"""Every exception, by what the caller can do next."""

from typing import Any

from ._results import CommitKey


class Error(Exception):
    """The base of all that smpdc raises."""


class Unavailable(Error):
    """The daemon cannot be reached, or the domain is still recovering, or another host leads it."""

    leader: str | None = None
    """The host that leads the replicated domain, if that is why."""


class InDoubt(Error):
    """A commit was sent and no decision came back. It may be committed: send it again under `key`."""

    key: CommitKey
    leader: str | None = None
    """The host to send it from, if another leads the replicated domain now."""


class Invalid(Error):
    """A name, value or argument is wrong."""


class LimitExceeded(Error):
    """A size, count or quota is over its limit."""

    is_passing: bool = False
    """The limit is on what is in use just now, so the same call may pass later."""


class NotFound(Error):
    """There is no such domain, blob, job, run or checkpoint."""


class AlreadyExists(Error):
    """The domain exists with other settings."""


class Denied(Error):
    """This user lacks a capability."""


class Held(Error):
    """Somebody else has the role or the flow."""


class BadState(Error):
    """The call does not fit what has happened so far."""


class Compacted(Error):
    """The daemon's history no longer reaches back that far."""


class Cancelled(Error):
    """The run or the job was cancelled."""


class Stuck(Error):
    """The run or the job waits for a person."""


class NotCommitted(Error):
    """This attempt applied nothing. `decision` has the daemon's own words, if it gave any."""

    decision: dict[str, Any] | None = None


class Conflict(NotCommitted):
    """What was read is out of date, or the branch has ended. Compute again, under the same key."""


class StaleOwner(NotCommitted):
    """Another process leads now. Stop, or lead again and reload."""


class KeyUsed(NotCommitted):
    """The commit key was aborted, or committed with other writes."""


class Expired(NotCommitted):
    """The key's epoch is retired. An earlier attempt may well have been committed."""


class MissingDependencies(NotCommitted):
    """A commit named in `after` has not happened yet."""


class Rejected(NotCommitted):
    """The writes break an invariant, overflow, or name a blob or claim that is gone."""


class ResourceDenied(NotCommitted):
    """Disk, memory or a quota is full. The same commit may pass later."""


class Disconnected(Unavailable):
    """The connection ended before the reply came."""


class Frozen(Disconnected):
    """The daemon has answered nothing for as long as the patience. The request may still be carried out."""


class Damaged(Unavailable):
    """A blob's file is missing, or does not match its digest."""


_KINDS: dict[str, type[Error]] = {
    "invalid": Invalid,
    "limit": LimitExceeded,
    "not_found": NotFound,
    "already_exists": AlreadyExists,
    "denied": Denied,
    "held": Held,
    "bad_state": BadState,
    "compacted": Compacted,
    "unavailable": Unavailable,
}

_RECOMPUTE = "read and compute again, then commit under the same key"
_REFUSALS: dict[str, tuple[type[NotCommitted], str]] = {
    "conflict_same_key": (KeyUsed, "other writes were committed under this key; new work needs a new key"),
    "aborted": (KeyUsed, "this key was aborted for good; new work needs a new key"),
    "expired": (Expired, "its epoch is retired, and it may have run before; new work needs a later epoch"),
    "stale_owner": (StaleOwner, "this process has lost its role; stop, or lead again and reload the state"),
    "invalid_evidence": (NotCommitted, "no verified round vouches for it; run one under the same key"),
    "missing_dependencies": (MissingDependencies, "send it again once its `after` keys are committed"),
    "stale_snapshot": (Conflict, f"a read is out of date; {_RECOMPUTE}"),
    "isolation_conflict": (Conflict, f"somebody else wrote first; {_RECOMPUTE}"),
    "rejected": (Rejected, "nothing was applied, and the key is still free"),
    "resource_denied": (ResourceDenied, "send it again once there is room"),
}


def is_full(error: BaseException) -> bool:
    return isinstance(error, ResourceDenied) or (isinstance(error, LimitExceeded) and error.is_passing)


def is_trouble(error: BaseException) -> bool:
    """Whether it is smpdc's own, and says nothing about the work."""
    return is_full(error) or isinstance(error, Unavailable | InDoubt | StaleOwner)


def summary(error: BaseException) -> str:
    """Its class and its message, short enough for any reply."""
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))[:1000]


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def from_reply(error: dict[str, Any]) -> Error:
    refusal = _KINDS.get(error["data"]["kind"], Error)(error["message"])
    if isinstance(refusal, Unavailable):
        refusal.leader = error["data"].get("leader")
    if isinstance(refusal, LimitExceeded):
        refusal.is_passing = error["data"].get("passing", False)
    return refusal


def from_decision(key: CommitKey, decision: dict[str, Any]) -> Error:
    status = decision["status"]
    if status == "invalid_scope":
        return Denied(decision["reason"])
    kind, advice = _REFUSALS.get(status, (NotCommitted, status))
    if status == "rejected" and decision["reason"] in ("ancestor", "cancelled", "timeout"):
        kind, advice = Conflict, f"its branch has ended; {_RECOMPUTE}"
    facts = ", ".join(f"{name}={fact!r}" for name, fact in decision.items() if name != "retry")
    error = kind(f"commit {key.op!r} was refused: {advice} ({facts})")
    error.decision = decision
    return error


def check_certain(key: CommitKey, decision: dict[str, Any], *, was_resent: bool) -> None:
    """A refusal speaks for an earlier, unanswered copy of the request only if the daemon had looked its key up."""
    if was_resent and decision["status"] == "expired":
        raise in_doubt(key, "its epoch was retired before its decision was read")
    if was_resent and decision["status"] == "invalid_scope":
        raise in_doubt(key, decision["reason"])


def in_doubt(key: CommitKey, cause: object) -> InDoubt:
    error = InDoubt(f"commit {key.op!r} may or may not be committed; retry only under the same key: {cause}")
    error.key, error.leader = key, getattr(cause, "leader", None)
    return error
