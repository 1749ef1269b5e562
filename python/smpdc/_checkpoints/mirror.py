"""Copying a series to other storage in the background, and bringing a checkpoint back from there.

A mirror holds `NAME/blobs/DIGEST`, an index `NAME/steps/STEP.json` for each checkpoint, and its writer's token in
`NAME/owner`. The index is written last, so a checkpoint is there whole or not at all.
"""

import json
import logging
import os
import threading
import time
from contextlib import suppress

from .._errors import BadState, Compacted, Damaged, Error, Invalid, StaleOwner, Unavailable
from .._transport.link import Fields
from .._transport.session import POLL_MS, Backoff, Session
from .._transport.threads import run
from .._values import decode, encode
from . import parallel
from .depot import Content, Depot, Displaced
from .files import content_hash
from .reading import Checkpoint, Snapshot
from .remote import FORMAT, Remote, index_path
from .series import Series, Shard

logger = logging.getLogger("smpdc")

_PAUSE_SECONDS_MAX = 30.0


def _identity(step: int, shards: dict[int, Shard]) -> str:
    return content_hash(json.dumps([step, shards], sort_keys=True).encode())


def _shards(index: Fields) -> dict[int, Shard]:
    return {int(rank): shard for rank, shard in index["shards"].items()}


class Mirror:
    """It blocks, so its session is one of threads.

    A key remembers which of the mirror's checkpoints this store has had. So one that was deleted here does not come
    back, and one that another machine has made is never taken for such a one.
    """

    def __init__(self, session: Session, prefix: str, fence: str | None, remote: Remote) -> None:
        self.fence = fence
        self._session = session
        self._prefix = prefix
        self._key = prefix.replace("/checkpoints/", "/checkpoint-mirrors/", 1)
        self._remote = remote
        self._token = os.urandom(12).hex().encode()
        self._indexes: dict[int, Fields] | None = None
        self._pushing = threading.RLock()

    def _had(self) -> set[str]:
        return set(decode(run(self._session.ask("state.get", keys=[self._key]))["entries"][0]["value"]) or ())

    def _remember(self, identities: set[str]) -> None:
        write = {"key": self._key, "value": encode(sorted(identities))}
        run(self._session.propose(self.fence, None, {"writes": [write]}))

    def _ahead(self, series: Series, indexes: dict[int, Fields]) -> list[int]:
        had, latest = self._had(), max(series.saved, default=-1)
        return [step for step in sorted(indexes) if step > latest and indexes[step]["id"] not in had]

    def catch_up(self, step: int | None, writer: str) -> None:
        """Brings back checkpoint `step` if it is missing, or else the newest sound one that is ahead of this store."""
        series = run(Series.read(self._session, self._prefix))
        try:
            indexes = self._remote.indexes({})
        except Unavailable as error:
            if not series.saved:
                raise
            logger.warning("restoring from this machine alone, because %s", error)
            return
        wanted = (
            self._ahead(series, indexes)
            if step is None
            else [step] * (step in indexes.keys() - series.saved.keys())
        )
        for found in reversed(wanted):
            try:
                self._fetch(found, indexes[found], writer, mends=False)
                self._remember(self._had() | {indexes[each]["id"] for each in wanted if each >= found})
                return
            except Damaged as error:
                if found == wanted[0] and not series.saved:
                    raise
                logger.warning("passing over checkpoint %d of the mirror: %s", found, error)

    def mend(self, checkpoint: Checkpoint, writer: str) -> bool:
        """Stores a damaged checkpoint's blobs again, if the mirror has them."""
        with suppress(Unavailable):
            index = self._remote.indexes({}).get(checkpoint.step)
            if index is not None and index["id"] == _identity(checkpoint.step, checkpoint.shards):
                self._fetch(checkpoint.step, index, writer, mends=True)
                return True
        return False

    def _fetch(self, step: int, index: Fields, writer: str, *, mends: bool) -> None:
        def content(digest: str) -> Content:
            return lambda: (self._remote.read(f"blobs/{digest}") or b"", None, 0)

        async def publish(series: Series) -> None:
            if step not in series.saved:
                series.put("saved", step, _shards(index))
                series.set_about(step, index["about"])

        backoff = Backoff(self._session)
        while True:
            depot = Depot(self._session, self.fence, self._prefix, step, writer, is_shared=not mends)
            try:
                depot.begin()
                for digest, stored in depot.store({it: content(it) for it in index["blobs"]}).items():
                    if stored != digest:
                        raise Damaged(f"{self._remote.name}/blobs/{digest} is missing or damaged")
                depot.finish(publish)
                return
            except Displaced as error:
                run(backoff.after_conflict(error))
            except Exception:
                depot.abandon(BadState())
                raise

    def start(self) -> None:
        threading.Thread(target=self._keep_up, name="smpdc-mirror", daemon=True).start()

    def _keep_up(self) -> None:
        session, failures = self._session, 0
        while not session.is_closed:
            try:
                index = run(session.ask("state.get", keys=[]))["index"]
                self._push()
                if failures:
                    logger.warning("the mirror %s is up to date again", self._remote.name)
                failures, changes = 0, list[Fields]()
                with suppress(Compacted):
                    while not changes:
                        found = run(
                            session.ask(
                                "state.watch",
                                prefix=f"{self._prefix}about/",
                                after_index=index,
                                wait_ms=POLL_MS,
                                background=True,
                            )
                        )
                        index, changes = found["index"], found["changes"]
            except Error as error:
                if not (failures or session.is_closed):
                    logger.error("checkpoints are not being mirrored: %s", error)
                if isinstance(error, StaleOwner | Invalid):
                    return
                time.sleep(min(_PAUSE_SECONDS_MAX, 0.1 * 2 ** min(failures := failures + 1, 10)))

    def finish(self) -> None:
        """Returns once the mirror has every checkpoint, and gives up after the patience."""
        backoff = Backoff(self._session)
        while True:
            try:
                return self._push()
            except Damaged:
                raise
            except Unavailable as error:
                run(
                    backoff.after_outage(Unavailable(f"a checkpoint is durable on this machine, but {error}"))
                )

    def _push(self) -> None:
        with self._pushing:
            try:
                while self._push_one():
                    pass
            except Unavailable:
                # A write may have got through.
                self._indexes = None if self._indexes is None else {}
                raise

    def _push_one(self) -> bool:
        """The newest that the mirror lacks. False if there is none."""
        remote = self._remote
        with Snapshot(self._session, self._prefix) as snapshot:
            series, indexes = snapshot.series, remote.indexes(self._indexes or {})
            if self._indexes is None:
                if ahead := self._ahead(series, indexes):
                    raise StaleOwner(
                        f"the mirror {remote.name} has checkpoint {ahead[-1]} of another machine; restore again"
                    )
                remote.write("owner", self._token)
            self._indexes = indexes
            ids = {step: _identity(step, shards) for step, shards in series.saved.items()}
            about = {step: series.about.get(step, {"metrics": {}}) for step in ids}
            lacking = [
                step
                for step, id in ids.items()
                if (indexes.get(step, {}).get("id"), indexes.get(step, {}).get("about")) != (id, about[step])
            ]
            if not lacking:
                return False
            checkpoint = Checkpoint(snapshot, step := max(lacking))
            blobs = self._upload(checkpoint)
        self._remember((had := self._had()) & {index["id"] for index in indexes.values()} | {ids[step]})
        index = {
            "format": FORMAT,
            "id": ids[step],
            "about": about[step],
            "shards": checkpoint.shards,
            "blobs": blobs,
        }
        self._check_owner()
        remote.write(index_path(step), json.dumps(index).encode())
        indexes[step] = index
        if step == max(ids):
            self._prune(series, indexes, had)
        return True

    def _upload(self, checkpoint: Checkpoint) -> list[str]:
        self._check_owner()
        present = self._remote.sizes("blobs")
        blobs = sorted(
            checkpoint.blobs() | {digest for shard in checkpoint.shards.values() for digest in shard.values()}
        )

        def upload(digest: str) -> None:
            self._remote.write(f"blobs/{digest}", checkpoint.open_blob(digest, verify=True).memory)

        parallel.each(upload, [digest for digest in blobs if digest not in present], parallel.DAEMON_THREADS)
        return blobs

    def _prune(self, series: Series, indexes: dict[int, Fields], had: set[str]) -> None:
        """What was deleted here goes, and of the rest what the series would not keep. Indexes go before their blobs."""
        about = {
            step: it["about"] for step, it in indexes.items() if step in series.saved or it["id"] not in had
        }
        kept = series.survivors(about, series.keep) | series.saved.keys()
        for step in indexes.keys() - kept:
            self._remote.delete(index_path(step))
            del indexes[step]
        needed = {digest for index in indexes.values() for digest in index["blobs"]}
        unneeded = self._remote.sizes("blobs").keys() - needed
        self._check_owner()
        parallel.each(lambda name: self._remote.delete(f"blobs/{name}"), unneeded, parallel.DAEMON_THREADS)

    def _check_owner(self) -> None:
        if self._remote.read("owner") != self._token:
            raise StaleOwner(
                f"another trainer has taken over the mirror {self._remote.name}; stop, or restore again"
            )
