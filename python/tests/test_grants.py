"""Each of the words of `smpdc grant` is enough for what a user would try with it."""

import os
import subprocess

import pytest
from conftest import fork

import smpdc

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a second user needs root")
np = pytest.importorskip("numpy")


def shell(daemon, *words):
    subprocess.run(
        [os.environ.get("SMPDC_BIN", "smpdc"), "--socket", daemon.socket, *words],
        check=True,
        capture_output=True,
    )


def double(run, n):
    run.step(lambda: "x" * 100_000)  # large enough to become a blob
    return 2 * n


def read(d, job):
    assert d.get("a") == 1 and d.keys("a") == ["a"]
    state = {"w": np.zeros(3)}
    assert d.checkpoints().load(state=state) == 0 and state["w"][0] == 1
    assert d.queue("done").result(job) == 7 and d.queue("done").dead_letters() == []
    assert d.runs() == ["first"] and d.handle("first").result() == 2
    with pytest.raises(smpdc.Denied, match="smpdc grant 0/test 1001 write"):
        d.commit("k", put={"a": 2})


def write(d, job):
    with d.lead("trainer"):
        d.transact("add", lambda tx: tx.add("a", 1))
        saved, state = d.checkpoints(keep=1), {"w": np.zeros(3)}
        saved.save(saved.restore(state=state))
        saved.wait()
    assert d.race("race", [lambda _: {"raced": 1}])
    queue = d.queue("pages")
    key = queue.put("x")
    assert queue.status(key) == "pending" and d.queue("done").result(job) == 7
    queue.cancel(key)
    queue.limit(concurrency=1)
    queue.schedule("yearly", "0 0 1 1 *", "x")
    d.start("double", 2, id="second")
    d.signal("second", "go")
    assert d.cancel("second") and d.delete_prefix("a") == 1
    with pytest.raises(smpdc.Denied, match="smpdc grant 0/test 1001 work"):
        queue.work(lambda job, tx: None, idle=0)


def work(d, job):
    key = d.queue("pages").put(3)
    d.queue("pages").work(lambda job, tx: tx.put("page", tx.get("a")) or 4, jobs=1)
    assert d.queue("pages").result(key) == 4
    assert d.run(d.workflow(double), 3, id="third") == 6


@pytest.mark.parametrize("use", [read, write, work])
def test_a_word_is_enough(daemon, d, use):
    d.commit("a", put={"a": 1})
    saved = d.checkpoints()
    saved.save(saved.restore(state={"w": np.ones(3)}))
    saved.wait()
    job = d.queue("done").put("x")
    d.queue("done").work(lambda job, tx: 7, jobs=1)
    d.run(d.workflow(double), 1, id="first")
    # All of it must come back from a backup, too.
    file = daemon.socket + ".backup"
    shell(daemon, "backup", file, "--domain", "test")
    shell(daemon, "domain", "delete", "test", "--force")
    shell(daemon, "restore", file, "--domain", "test")
    shell(daemon, "grant", "test", "1001", use.__name__)
    os.chmod(os.path.dirname(daemon.socket), 0o711)
    os.chmod(daemon.socket, 0o666)

    def as_guest():
        os.setuid(1001)
        use(smpdc.open("test", socket=daemon.socket), job)

    assert os.waitpid(fork(as_guest), 0)[1] == 0
