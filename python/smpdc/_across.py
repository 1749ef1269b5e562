"""One commit in several domains."""

import os
from typing import Self

from ._branch import Policy, effect_fields
from ._errors import Invalid, Unavailable, from_decision, in_doubt
from ._link import Fields
from ._results import CommitKey, Receipt
from ._session import Backoff, Session, receipt
from ._values import commit_key, key_fields


class Part:
    """One domain's guards, writes and effects, for `commit_across`."""

    def __init__(self, session: Session, fence: str | None, proposal: Fields) -> None:
        self._session = session
        self._fence = fence
        self._effects: list[Fields] = []
        self._proposal = {**proposal, "domain": session.domain, "effects": self._effects}

    def effect(
        self,
        target: str,
        payload: object,
        *,
        name: str | None = None,
        policy: Policy = "at_least_once",
        order: str | None = None,
        compensates: str | None = None,
    ) -> Self:
        """Queues a job for `target` in this domain, once every part is durable."""
        self._effects.append(
            effect_fields(len(self._effects), target, payload, name, policy, order, compensates)
        )
        return self

    async def _fenced(self) -> Fields:
        fence = self._fence or await self._session.roleless_fence(self._session.link())
        return {**self._proposal, "fence": fence}


async def commit_across(key: str | CommitKey, *parts: Part) -> dict[str, Receipt]:
    """Commits every part or none, once for this `key`, and returns a receipt for each domain.

    The domains must be of one daemon and one local durability class. `Domain.part` makes a part.
    """
    if not parts:
        raise Invalid("a commit across domains needs a part, such as d.part(put={...})")
    if len(sockets := {os.path.realpath(part._session.path) for part in parts}) > 1:
        raise Invalid(
            f"the parts of one commit must be on one daemon, not on {' and '.join(sorted(sockets))}"
        )
    key, session = commit_key(key), parts[0]._session
    by_domain = {part._session.domain: part for part in parts}
    backoff, is_in_doubt = Backoff(session), False
    while True:
        try:
            request = {**key_fields(key), "parts": [await part._fenced() for part in parts]}
            reply = session.link().send("commit.across", request)
            was_in_doubt, is_in_doubt = is_in_doubt, True
            decision = await reply.get()
            status = decision["status"]
            if status == "unknown_decision":
                raise Unavailable("a domain's storage failed")
            is_in_doubt = was_in_doubt
            if status == "stale_owner" and (stale := by_domain[decision["domain"]])._fence is None:
                stale._session.link().roleless_fence = None
                raise Unavailable("a domain has lost this connection's fence")
            break
        except Unavailable as error:
            try:
                await backoff.after_outage(error)
            except Unavailable:
                raise (in_doubt(key, error) if is_in_doubt else error) from None
    if status == "expired" and is_in_doubt:
        raise in_doubt(key, "its epoch was retired before its decision was read")
    if "parts" not in decision:
        raise from_decision(key, decision)
    return {
        name: receipt(
            key, {**decision["parts"][name], "status": status}, part._effects, is_resend=is_in_doubt
        )
        for name, part in by_domain.items()
    }
