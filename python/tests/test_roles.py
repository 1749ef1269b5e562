import os
import signal
import time

import pytest
from conftest import eventually, fork

import smpdc


def test_a_role_is_renewed_and_outlasts_a_restart(daemon, d, join):
    with d.lead("boss", ttl=1.5) as role:
        daemon.restart()
        with pytest.raises(smpdc.Held, match="takeover"), join().lead("boss", timeout=2.5):
            pass
        d.commit(put={"a": 1})
    with join().lead("boss", timeout=0) as successor:
        assert (role.lost, successor.generation) == (False, role.generation + 1)


def test_a_deposed_leader_commits_nothing_until_it_leads_again(d, join):
    attempts = [
        lambda: d.commit(put={"a": 1}),
        lambda: d.transact("k", lambda tx: tx.put("a", 1)),
        lambda: d.speculate("chain", lambda _, tx: tx.put("a", 1), steps=5),
        lambda: d.queue("jobs").put(1),
        lambda: d.abort("k"),
    ]
    with d.lead("boss", ttl=0.1) as role, join().lead("boss", takeover=True):
        for attempt in attempts:
            with pytest.raises(smpdc.StaleOwner):
                attempt()
        eventually(lambda: role.lost)
    with pytest.raises(smpdc.StaleOwner):
        attempts[0]()
    assert d.get("a") is None
    with d.lead("boss"):
        attempts[0]()


def test_a_dead_leaders_child_does_not_keep_its_role(d):
    def lead():
        with d.lead("boss", ttl=600):
            fork(lambda: next(change for change in d.watch("over")))
            d.commit(put={"leading": 1})
            time.sleep(600)

    leader = fork(lead)
    next(d.watch("leading"))
    os.kill(leader, signal.SIGKILL)
    os.waitpid(leader, 0)
    try:
        with d.lead("boss", timeout=30) as role:
            assert role.generation == 2
    finally:
        d.commit(put={"over": 1})


def test_a_child_commits_as_its_parent_and_releases_nothing(d):
    leading = d.lead("boss")
    with leading:
        child = fork(lambda: (d.commit(put={"a": 1}), leading.__exit__(None, None, None)))
        assert os.waitpid(child, 0)[1] == 0
        d.commit(put={"a": 2})
    assert [commit["role"] for commit in d.call("commit.list", domain="test")["commits"]] == ["boss", "boss"]


def test_a_process_is_pinned(d):
    def pin():
        flow = d.pin("worker")
        assert set(flow.cpus) == os.sched_getaffinity(0)
        d.unpin("worker")

    assert os.waitpid(fork(pin), 0)[1] == 0
