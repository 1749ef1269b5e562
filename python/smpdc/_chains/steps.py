"""How far a chain has got, as its commit keys tell. The Rust client reads and writes the same.

Step n commits under the key n, after step n - 1. Aborting that key instead ends the chain. A chain that does not
start at 0 has its first step's number in the key that is named like its namespace.

That namespace is `.smpdc/chains/NAME`, or `.smpdc/stages/STREAM` for a stream's consumer, and step n is in epoch
n // 4096. A name has 1 to 256 bytes, and one of more than 242 gives `.smpdc/chain-HASH`, with its 128-bit FNV-1a hash
in hex. A chain keeps the epoch of its latest step and the one before, and retires the rest.

Release 6b5a335 used the bare name as the namespace. A chain that has no keys of its own yet looks there, goes on after
the last step that it finds, and aborts the next old key to stop an old client. So that a program's own key `0` does not
pass for such a step, the clients first abort that key under the schema `.smpdc/not-a-step`.
"""

from typing import NamedTuple

from .._commits.keys import RESERVED, disclaimer, unreserved
from .._errors import Expired, Invalid, from_decision
from .._results import CommitKey
from .._transport.link import Fields
from .._transport.session import Session
from .._values import key_fields

# Part of every step's commit key, and so fixed for ever.
_EPOCH_STEPS = 4096
# The search gives up here, where every epoch is retired.
_STEPS_MAX = 2**62
_LABEL_BYTES_MAX = 256
_USED = ("committed", "expired")


class Position(NamedTuple):
    """`next` is the first step that is not committed."""

    next: int
    is_ended: bool


def _key_in(namespace: str, step: int) -> CommitKey:
    return CommitKey(str(step), namespace=namespace, epoch=step // _EPOCH_STEPS)


class Steps:
    """`name` is also the namespace that the steps had in release 6b5a335."""

    def __init__(self, session: Session, fence: str | None, name: str, namespace: str) -> None:
        self.name = name
        self._session = session
        self._fence = fence
        self._namespace = namespace
        self._retired_epochs = 0

    def key(self, step: int) -> CommitKey:
        return _key_in(self._namespace, step)

    def after(self, step: int) -> list[Fields]:
        """The guard that keeps a step from committing once a restore or a crash has taken back the one before."""
        return [key_fields(self.key(step - 1))] if step else []

    async def locate(self, guess: int) -> Position:
        """`guess` saves time if every step below it is committed."""
        if guess and (await self._query(self.key(guess - 1)))["status"] == "committed":
            return await self._search(self._namespace, guess)
        self._retired_epochs = 0
        has_step_zero = (await self._query(self.key(0)))["status"] != "absent"
        origin = (await self._session.ask("state.get", keys=[self._namespace]))["entries"][0]["value"]
        if origin is None and not has_step_zero and (origin := await self._close_old_chain()):
            # One commit, under the key of the step before, stands for all that are done.
            writes = [{"key": self._namespace, "value": origin}]
            await self._session.propose(self._fence, self.key(origin - 1), {"writes": writes})
        return await self._search(self._namespace, origin or 0)

    async def end(self, step: int) -> bool:
        """Ends the chain for good, unless it is no longer at this step."""
        return await self._abort(self.key(step), self.after(step))

    async def retire_behind(self, committed: int) -> None:
        """The epoch before that of the `committed` step stays, for a twin that has a step of it in doubt."""
        if (epochs := committed // _EPOCH_STEPS - 1) > self._retired_epochs:
            self._retired_epochs = epochs
            await self._session.retire_quietly(self._fence, self._namespace, epochs - 1)

    async def _query(self, key: CommitKey) -> Fields:
        return await self._session.ask("commit.query", **key_fields(key))

    async def _abort(self, key: CommitKey, after: list[Fields]) -> bool:
        found = await self._session.ask_as_owner(self._fence, "commit.abort", **key_fields(key), after=after)
        if found["status"] not in ("aborted", "missing_dependencies", *_USED):
            raise from_decision(key, found)
        return bool(found["status"] == "aborted")

    async def _search(self, namespace: str, start: int) -> Position:
        """Steps commit in order, so it bisects. Retired steps count only if a committed one follows them."""
        low, high, stride, below, at_high = start, _STEPS_MAX, 1, "committed", None
        while low < high:
            step = (low + high) // 2 if at_high else low + stride - 1
            status = (await self._query(_key_in(namespace, step)))["status"]
            if status in _USED:
                low, stride, below = step + 1, 2 * stride, status
            else:
                high, at_high = step, status
        if at_high and below == "committed":
            return Position(high, at_high == "aborted")
        # A twin may have run on and retired them meanwhile.
        if at_high and (await self._query(_key_in(namespace, high)))["status"] in _USED:
            return await self._search(namespace, high)
        raise Expired(
            f"the namespace {namespace!r} is retired, so nothing says which steps of chain {self.name!r} "
            "have run; give the chain another name"
        )

    async def _close_old_chain(self) -> int:
        """Counts the steps that release 6b5a335 committed, and shuts out a client of that release that still runs."""
        first = await self._query(_key_in(self.name, 0))
        if first["status"] not in _USED:
            return 0
        if first["status"] == "committed":
            disclaimed = await self._query(disclaimer(self.name))
            if disclaimed["status"] == "aborted" and disclaimed["index"] < first["index"]:
                return 0
        while True:
            steps = (await self._search(self.name, 0)).next
            if await self._abort(_key_in(self.name, steps), []):
                return steps


def steps_of(session: Session, fence: str | None, name: str) -> Steps:
    name = unreserved("a chain's name", name)
    if not 0 < len(name.encode()) <= _LABEL_BYTES_MAX:
        raise Invalid(f"a chain's name must have 1 to {_LABEL_BYTES_MAX} bytes, unlike {name!r}")
    namespace = f"{RESERVED}/chains/{name}"
    if len(namespace.encode()) > _LABEL_BYTES_MAX:
        namespace = f"{RESERVED}/chain-{_fnv1a_128(name.encode()):032x}"
    return Steps(session, fence, name, namespace)


def _fnv1a_128(data: bytes) -> int:
    value = 0x6C62272E07BB014262B821756295C58D
    for byte in data:
        value = (value ^ byte) * (2**88 + 0x13B) % 2**128
    return value
