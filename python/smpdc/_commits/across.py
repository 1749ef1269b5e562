"""One commit in several domains."""

import os
from typing import Self

from .._errors import Invalid, from_decision
from .._results import CommitKey, Receipt
from .._transport.link import Fields
from .._transport.session import Session, receipt
from .._values import commit_key, key_fields
from .branch import Policy, effect_fields
from .keys import admit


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
        delay: float = 0.0,
        priority: int = 0,
    ) -> Self:
        """Queues a job for `target` in this domain, once every part is durable."""
        self._effects.append(
            effect_fields(
                len(self._effects), target, payload, name, policy, order, compensates, delay, priority
            )
        )
        return self


async def commit_across(key: str | CommitKey, *parts: Part) -> dict[str, Receipt]:
    """Commits every part or none, once for this `key`, and returns a receipt for each domain.

    The domains must be of one daemon and one local durability class. `Domain.part` makes a part.
    """
    if not parts:
        raise Invalid("a commit across domains needs a part, such as d.part(put={...})")
    if len(sockets := {os.path.realpath(part._session.address.socket) for part in parts}) > 1:
        raise Invalid(
            f"the parts of one commit must be on one daemon, not on {' and '.join(sorted(sockets))}"
        )
    key, session = commit_key(key), parts[0]._session
    for part in parts:
        await admit(part._session, part._fence, key)
    sent = [{**part._proposal, "fence": part._fence} for part in parts]
    roleless = [(part._session, fields) for part, fields in zip(parts, sent, strict=True) if not part._fence]
    if len({part._session.name for part in parts}) < len({part._session.domain for part in parts}):
        raise Invalid("two of the domains were opened under one name; open them as USER/NAME")
    decision, was_resent = await session.decide(
        key, "commit.across", {**key_fields(key), "parts": sent}, roleless
    )
    if "parts" not in decision:
        raise from_decision(key, decision)
    return {
        part._session.name: receipt(
            key,
            {**decision["parts"][part._session.domain], "status": decision["status"]},
            part._effects,
            is_resend=was_resent,
        )
        for part in parts
    }
