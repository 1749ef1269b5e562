"""Rounds in one call: each candidate runs on a thread that is a flow of its own."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._commits.calls import check_function
from .._commits.keys import unreserved
from .._commits.transact import _earlier
from .._errors import Conflict, Error, Invalid, KeyUsed, NotCommitted, NotFound
from .._results import CommitKey, Committed, Earlier
from .._transport.link import Fields
from .._transport.session import POLL_MS, Backoff, Session
from .._transport.threads import Threads, run
from .._values import check_positive, decode, encode, key_fields, milliseconds, several, text


@dataclass(frozen=True, slots=True)
class Attempt:
    """What a candidate is given. `cancelled` is set once the round has ended: long work should look, and give up."""

    inputs: Mapping[str, Any]
    cancelled: threading.Event


Candidate = Callable[[Attempt], Mapping[str, object]]


async def reconcile(
    session: Session,
    fence: str | None,
    key: CommitKey,
    candidates: Iterable[Candidate],
    inputs: Iterable[str],
    timeout: float,
    policy: Fields,
) -> Committed[dict[str, Any]] | Earlier:
    check_positive(timeout=timeout)
    candidates, backoff = list(candidates), Backoff(session)
    if not candidates or any(not callable(each) or inspect.iscoroutinefunction(each) for each in candidates):
        raise Invalid("candidates must be one or more plain functions: each runs on a thread of its own")
    for candidate in candidates:
        check_function(candidate)
    keys = [text("a key", each) for each in several("inputs", inputs)]
    opening = {**key_fields(key), "keys": keys, "ttl_ms": milliseconds(timeout)}
    while True:
        if earlier := await _earlier(session, key):
            return earlier
        try:
            return await _Round(session, candidates).run(fence, key, opening, policy)
        except (Conflict, KeyUsed, NotFound) as error:
            # An input has changed, a twin has committed, or a restart has taken the round.
            await backoff.after_conflict(error)


class _Round:
    def __init__(self, session: Session, candidates: list[Candidate]) -> None:
        stem = f"candidate-{os.urandom(6).hex()}"
        self._session = session
        self._sources = {f"{stem}-{number}": candidate for number, candidate in enumerate(candidates)}
        self._ended = threading.Event()
        self._failures: list[BaseException] = []

    async def run(
        self, fence: str | None, key: CommitKey, opening: Fields, policy: Fields
    ) -> Committed[dict[str, Any]] | Earlier:
        session = self._session
        opened = await session.ask("round.open", **opening, policy={**policy, "sources": list(self._sources)})
        info: Fields = {"state": "open"}
        try:
            for flow in self._sources:
                threading.Thread(target=self._take_part, args=(flow, opened), name=flow, daemon=True).start()
            while info["state"] == "open":
                info = await session.ask("round.status", round=opened["round"], wait_ms=POLL_MS)
        finally:
            self._ended.set()
        proposal = {"writes": info["writes"], "evidence": opened["round"]}
        try:
            done = await session.propose(fence, key, proposal)
        except NotCommitted as refusal:
            await session.ask("round.status", round=opened["round"])
            raise refusal from next(iter(self._failures), None)
        if done.repeated:
            return Earlier(done.index)
        return Committed({write["key"]: decode(write["value"]) for write in info["writes"]}, done.index)

    def _take_part(self, flow: str, opened: Fields) -> None:
        shared = self._session
        own = Session(Threads(), shared.address, shared.domain, shared.patience, shared.attempts)
        try:
            run(own.call("flow.register", {"flow": flow, "tid": threading.get_native_id()}))
            try:
                self._submit(own, flow, opened)
            finally:
                with suppress(Error):
                    run(own.call("flow.release", {"flow": flow}))
        except Error as failure:
            # This source cannot even report its failure, and the round must not wait for it.
            self._failures.insert(0, failure)
            with suppress(Error):
                run(own.ask("round.cancel", round=opened["round"]))
        finally:
            own.close()

    def _submit(self, own: Session, flow: str, opened: Fields) -> None:
        present = (entry for entry in opened["entries"] if entry["value"] is not None)
        attempt = Attempt({entry["key"]: decode(entry["value"]) for entry in present}, self._ended)
        try:
            result = {} if self._ended.is_set() else self._sources[flow](attempt)
            if not self._ended.is_set():
                writes = [
                    {"key": unreserved("a key", name), "value": encode(value)}
                    for name, value in result.items()
                ]
                run(own.ask("round.submit", round=opened["round"], flow=flow, writes=writes))
        except BaseException as failure:  # noqa: BLE001 (it is the cause of a round with no result)
            self._failures.append(failure)
            run(own.ask("round.submit", round=opened["round"], flow=flow, failure=repr(failure)[:256]))
