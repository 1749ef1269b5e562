"""The daemon of a folder, which `data=` and `--data` start."""

import asyncio
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import beside, eventually, fork

import smpdc
import smpdc.aio


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("SMPDC_BIN", shutil.which(os.environ.get("SMPDC_BIN", "smpdc")))
    monkeypatch.delenv("SMPDC_SOCKET", raising=False)
    monkeypatch.delenv("SMPDC_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "state"


def command(*arguments, status=0):
    ended = subprocess.run([os.environ["SMPDC_BIN"], *arguments], capture_output=True, text=True, check=False)
    assert ended.returncode == status, ended.stderr
    return ended.stderr if status else ended.stdout


def pid_of(d):
    d.entries()  # It waits out a restart, which `call` does not.
    return d.call("daemon.status")["pid"]


def has_ended(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    return True


def end(pid, how=signal.SIGKILL):
    os.kill(pid, how)
    eventually(lambda: has_ended(pid))


def test_racing_processes_share_one_daemon(state):
    barrier, release = os.pipe()

    def race():
        os.close(release)
        os.read(barrier, 1)
        with smpdc.open("test", data=state) as d:
            d.commit(f"{os.getpid()}", add={"count": 1, f"pid/{pid_of(d)}": 1})

    racers = [fork(race) for _ in range(6)]
    os.close(release)
    os.close(barrier)
    assert [os.waitpid(racer, 0)[1] for racer in racers] == [0] * 6
    with smpdc.open("test", data=state) as d:
        assert d.get("count") == 6
        assert list(d.scan("pid/").values()) == [6]


def test_it_stops_when_neither_a_connection_nor_a_flow_is_left(state):
    flow = [os.environ["SMPDC_BIN"], "run", "--data", "state", "--flow", "f", "sh", "-c", "echo; read line"]
    with (
        smpdc.open("test", data="connected") as connected,
        subprocess.Popen(flow, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running,
    ):
        running.stdout.readline()
        with smpdc.open("test", data=state) as d, smpdc.open("test", data="unused") as unused:
            pids = [pid_of(connected), pid_of(d), pid_of(unused)]
        assert Path(f"/proc/{running.pid}/task/{running.pid}/children").read_text() == ""
        eventually(lambda: has_ended(pids[2]))
        assert [has_ended(pid) for pid in pids] == [False, False, True]
    eventually(lambda: all(map(has_ended, pids)))
    assert "sound" in command("verify", "--data", "state")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_handle_starts_it_again_after_a_chdir_and_in_a_fork(state, how):
    with smpdc.open("test", data="./state") as d:
        os.chdir("/")
        d.commit("a", add={"n": 1})
        end(pid_of(d), how)
        d.commit("b", add={"n": 1})
        end(pid_of(d), how)
        assert os.waitpid(fork(lambda: d.commit("c", add={"n": 1})), 0)[1] == 0
        assert d.get("n") == 3


def test_a_newcomer_waits_for_the_store_without_blocking_its_event_loop(state):
    state.mkdir()
    predecessor = os.open(state, os.O_RDONLY)
    fcntl.flock(predecessor, fcntl.LOCK_EX)

    async def main():
        asyncio.get_running_loop().call_later(0.1, os.close, predecessor)
        async with await smpdc.aio.open("test", data=state) as d:
            await d.commit("a", put={"n": 1})
            end((await d.call("daemon.status"))["pid"])
            return await d.get("n")

    assert asyncio.run(main()) == 1


def test_a_newcomer_that_a_daemon_hangs_up_on_starts_the_next(state):
    with smpdc.open("test", data=state) as d:
        d.commit("a", put={"n": 7})
        end(pid_of(d), signal.SIGTERM)

    def meets_a_stopping_daemon(newcomer):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("state/smpdc.sock")
            listener.listen()
            with beside(newcomer) as outcome, listener.accept()[0]:
                listener.close()
        return outcome.result()

    with meets_a_stopping_daemon(lambda: smpdc.open("test", data=state, patience=0)) as d:
        end(d.call("daemon.status")["pid"], signal.SIGTERM)
    assert "7" in meets_a_stopping_daemon(lambda: command("get", "test", "n", "--data", "state"))


def test_every_spelling_of_an_odd_path_is_one_store(state):
    odd = Path(os.fsdecode(b"--odd \n\xff'$x"), "long" * 40, "state")
    state.symlink_to(odd)
    with smpdc.open("test", data=odd) as d, smpdc.open("other", data="state/../state/") as other:
        smpdc.commit_across("a", d.part(put={"n": 7}), other.part(put={"n": 8}))
        assert "7" in command("get", "test", "n", f"--data={odd}")
        end(pid_of(d))
        assert "8" in command("get", "other", "n", "--data", "state")


def test_it_takes_nothing_from_its_starter(state):
    reader, writer = os.pipe()
    cpus = os.sched_getaffinity(0)

    def handicap():
        os.sched_setaffinity(0, [min(cpus)])
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    program = os.environ["SMPDC_BIN"]
    starter = [program, "commit", "test", "a", "--create", "--data", state]
    subprocess.run(starter, check=True, capture_output=True, pass_fds=[writer], preexec_fn=handicap)
    with smpdc.open("test", data=state) as d:
        pid = pid_of(d)
        os.close(writer)
        os.set_blocking(reader, False)
        assert os.read(reader, 1) == b""
        os.close(reader)
        assert os.getsid(pid) == pid
        assert os.sched_getaffinity(pid) >= cpus
        status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        assert int(status["SigIgn"], 16) & 1 << signal.SIGQUIT - 1 == 0
        end(pid, signal.SIGTERM)


def test_a_deleted_store_does_not_come_back_empty(state):
    with smpdc.open("test", data=state) as d:
        d.commit("a", put={"n": 1})
        pid = pid_of(d)
        shutil.rmtree(state)
        eventually(lambda: has_ended(pid))
        with pytest.raises(smpdc.Unavailable, match="holds no store"):
            d.get("n")
        assert not state.exists()


def test_the_daemon_of_a_deleted_store_leaves_the_next_one_alone(state):
    def files():
        return {file: file.read_bytes() for file in (state / "domains").rglob("*") if file.is_file()}

    with smpdc.open("test", data=state) as d:
        d.commit("a", put={"n": 1})
        old = pid_of(d)
        os.kill(old, signal.SIGSTOP)
    try:
        shutil.rmtree(state)
        with smpdc.open("test", data=state) as d:
            assert not d.commit("a", put={"n": 2}).repeated
            end(pid_of(d))
        before = files()
    finally:
        end(old, signal.SIGCONT)
    assert files() == before
    assert "2" in command("get", "test", "n", "--data", "state")


def test_reading_makes_no_store(state):
    with pytest.raises(smpdc.NotFound, match="holds no store"):
        smpdc.open("test", data=state, create=False)
    assert "holds no store" in command("get", "test", "--data", "state", status=1)
    assert not state.exists()
    state.mkdir()
    assert "holds no store" in command("status", "--data", "state", status=1)
    assert not list(state.iterdir())


def test_a_start_that_fails_says_why(state, monkeypatch):
    def refusal(**options):
        with pytest.raises(smpdc.Error) as raised:
            smpdc.open("test", **{"data": state, **options})
        return str(raised.value)

    state.mkdir(0o755)
    (state / "notes.txt").write_text("mine")
    assert "a folder of its own" in refusal()
    assert (os.listdir(state), state.stat().st_mode & 0o777) == (["notes.txt"], 0o755)
    assert "notes.txt" in refusal(data=state / "notes.txt")
    (state / "notes.txt").rename(state / "smpdc.toml")
    assert "not a valid config" in refusal()
    assert "is no path" in refusal(data="")
    assert "keep one" in refusal(socket="other")
    monkeypatch.setenv("SMPDC_BIN", "missing")
    assert "cannot find the program" in refusal()


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
def test_nobody_starts_the_daemon_of_another_users_store(state):
    with smpdc.open("test", data=state) as d:
        end(pid_of(d))
    os.chown(state / "catalog", 65534, 65534)
    assert "belongs to user 65534" in command("status", "--data", "state", status=1)


def test_a_folder_that_is_served_already_is_joined(state, daemon):
    with smpdc.open("test", data=daemon.data) as d, smpdc.open("test", socket=daemon.socket) as same:
        assert pid_of(d) == pid_of(same)


def test_run_hands_the_folder_on(state, monkeypatch):
    monkeypatch.setenv("SMPDC_SOCKET", "overridden")
    source = """if True:
        import os, smpdc
        os.chdir("/")
        d = smpdc.open("test")
        os.kill(d.call("daemon.status")["pid"], 9)
        d.commit("a", put={"n": 1})
    """
    command("run", "--data", "state", "--flow", "f", "--", sys.executable, "-c", source)
    monkeypatch.setenv("SMPDC_DATA", "state")
    assert "keep one" in command("status", status=1)
    monkeypatch.setenv("SMPDC_SOCKET", "")
    assert json.loads(command("get", "test", "n", "--json"))["entries"][0]["value"] == 1
