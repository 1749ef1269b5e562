import os
import re
import signal
import subprocess
import sys
import time

import pytest
from supervising import Site, children_of, is_alive, parent_of, send, until

import smpdc

LEADER = """
    with d.lead("main") as role:
        while True:
            d.commit(put={"holder": [os.getpid(), role.generation, int(os.environ["SMPDC_FLOW_GENERATION"])]})
            time.sleep(0.01)
"""
TREE = """
    [flows.a]
    command = ["sh", "-c", "(setsid sleep 1000 & echo $! >> pids); sleep 1000 & echo $! $$ >> pids; wait"]
"""


@pytest.fixture
def site(daemon, tmp_path):
    with Site(daemon, tmp_path) as site:
        yield site


def tree(site, start=0):
    """The processes of that start of `TREE`."""
    path = site.folder / "pids"
    pids = until(lambda: path.exists() and len(found := path.read_text().split()) >= 3 * start + 3 and found)
    return [int(pid) for pid in pids[3 * start : 3 * start + 3]]


def holder(d, other_than=None):
    return until(lambda: (it := d.get("holder")) and it[0] != other_than and it)


def test_flows_run_in_order_with_their_names_before_their_lines(site):
    (site.folder / "sub").mkdir()
    site.write(
        "flows.toml",
        """
        [flows.second]
        command = ["sh", "-c", "cat ../made; printf %s $WORD >&2"]
        directory = "sub"
        env = { WORD = "$HOME" }
        after = "z"
        [flows.z]
        command = ["sh", "-c", "sleep 0.3; echo $SMPDC_FLOW > made"]
        """,
    )
    ended = site.run("up", site.folder / "flows.toml", cwd="/")
    assert (ended.returncode, ended.stdout) == (0, "second | z\n")
    assert "second | $HOME\n" in ended.stderr


def test_a_crash_loop_is_given_up_with_its_last_error_and_fails_those_after_it(site):
    site.write(
        "flows.toml",
        """
        flows.a.command = ["sh", "-c", "echo no such table >&2; exit 3"]
        flows.b = { command = ["true"], after = ["a"] }
        """,
    )
    ended = site.run("up")
    assert ended.returncode == 1 and "failed: a, b" in ended.stderr
    assert "8 times in a row, and is given up (exit 3: no such table)" in ended.stderr


@pytest.mark.parametrize("victim", ["command", "keeper"])
def test_a_tree_ends_and_starts_together_on_the_same_cores(site, victim):
    site.write("flows.toml", TREE)
    site.start()
    first, before = tree(site), site.settled()
    if len(os.sched_getaffinity(0)) > 1:
        site.run("flow", "move", "a")
        before = site.settled()
    send(before["pid"] if victim == "command" else parent_of(before["pid"]))
    second, after = tree(site, 1), site.settled(restarts=1)
    assert not any(map(is_alive, first)) and all(map(is_alive, second))
    assert (after["cpus"], after["generation"], after["last_exit"]) == (before["cpus"], 2, "SIGKILL")
    assert (
        "SIGKILL" in site.run("flow", "list").stdout and "SIGKILL" in site.run("top", "--interval=.01").stdout
    )
    assert 'smpdc_flow_restarts_total{flow="a"} 1' in site.run("metrics").stdout


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_supervisor_and_a_second_starts_nothing(site, how):
    site.write("flows.toml", TREE)
    up, pids = site.start(), tree(site)
    for _ in range(2):
        second = site.run("up")
        assert second.returncode == 1 and f"supervisor with pid {up.pid}" in second.stderr
        up.send_signal(signal.SIGSTOP)
        site.daemon.restart()
    up.send_signal(signal.SIGCONT)
    up.send_signal(how)
    assert up.wait() == -how
    until(lambda: not any(map(is_alive, pids)))
    assert len((site.folder / "pids").read_text().split()) == 3


def test_what_is_left_of_a_supervisor_killed_with_its_keepers_ends_at_the_next_start(site):
    site.write("flows.toml", TREE)
    up, pids = site.start(), tree(site)
    keeper = parent_of(pids[2])
    for pid, how in [(up.pid, signal.SIGSTOP), (keeper, signal.SIGKILL), (up.pid, signal.SIGKILL)]:
        send(pid, how)
    up.wait()
    assert is_alive(pids[0])
    site.start()
    tree(site, 1)
    until(lambda: not any(map(is_alive, pids)))


def test_one_that_ignores_sigterm_is_killed(site):
    up = site.start(
        "run", "--flow=a", "--stop-timeout=200ms", "sh", "-c", "trap '' TERM; echo deaf; sleep 1000"
    )
    until(lambda: "deaf" in site.output)
    up.terminate()
    assert up.wait(60) == -signal.SIGTERM


def test_run_restarts_one_command_with_its_own_input_and_status(site):
    script = "if [ -e tried ]; then cat; else touch tried; exit 1; fi"
    ended = site.run("run", "--flow=a", "--restart", "--", "sh", "-c", script, input="typed")
    assert (ended.returncode, ended.stdout) == (0, "typed")
    assert site.run("run", "--flow=a", "--restart=never", "sh", "-c", "exit 7").returncode == 7


def test_a_standby_gets_cores_and_role_together_even_across_a_restart_of_the_daemon(site, d):
    site.flow(LEADER, "standby = 1", "exclusive = true")
    up, (pid, role, generation) = site.start(), holder(d)
    before = site.settled(standbys=1)
    up.send_signal(signal.SIGSTOP)
    site.daemon.restart()
    send(pid)
    time.sleep(0.5)
    assert holder(d)[0] == pid, "the role is free, but only with the flow"
    up.send_signal(signal.SIGCONT)
    heir, after = holder(d, other_than=pid), site.settled(restarts=1, standbys=1)
    assert heir == [after["pid"], role + 1, generation + 1] and after["generation"] == generation + 1
    assert os.sched_getaffinity(after["pid"]) == set(before["cpus"]) and after["exclusive"]


def test_a_standby_of_a_program_without_a_role_reads_nothing_early(site, d):
    site.flow("d.commit(put={'n': d.get('n', 0) + 1}); time.sleep(1000)", "standby = 2")
    site.start()
    for count in (1, 2):
        until(lambda: d.get("n") == count)  # noqa: B023
        pid = site.settled(standbys=2, generation=count)["pid"]
        assert d.get("n") == count
        send(pid)


def test_a_hung_holder_is_fenced_in_spite_of_its_heartbeats(site, d):
    site.flow(
        """
        import threading
        threading.Thread(target=lambda: list(d.watch("never", background=True)), daemon=True).start()
        with d.lead("main", ttl=0.3):
            if d.commit(add={"starts": 1}).sums["starts"] == 1:
                d.queue("jobs").work(lambda job, _: time.sleep(job.payload), concurrency=2)
        """,
        'hang_after = "2s"',
        "standby = 1",
    )
    for seconds in (1000, 0):
        d.queue("jobs").put(seconds)
    ended = site.run("up")
    assert ended.returncode == 0 and "no progress for 2s" in ended.stderr and d.get("starts") == 2


def test_a_fenced_process_can_do_nothing_though_it_lives(site, d):
    site.flow("\n    d = smpdc.open('test', patience=2)" + LEADER)
    up, (pid, *_) = site.start(), holder(d)
    up.send_signal(signal.SIGSTOP)
    d.call("flow.fence", flow="a", generation=1)
    with d.lead("main", timeout=60):
        assert "pid" not in site.listed()
    until(lambda: not is_alive(pid))
    up.send_signal(signal.SIGCONT)
    until(lambda: "fenced" in site.output)


def test_progress_waiting_and_a_stalled_daemon_are_no_hang(site, d):
    site.flow(
        """
        d.commit(put={"phase": "progress"})
        while not d.get("go"):
            d.progress()
            time.sleep(0.01)
        d.queue("jobs").work(lambda *_: None, jobs=1)
        """,
        'hang_after = "2s"',
        "standby = 1",
    )
    up = site.start()
    until(lambda: d.get("phase"))
    time.sleep(2.3)
    with site.daemon.frozen():
        time.sleep(2.3)
    d.commit(put={"go": True})
    time.sleep(2.3)
    assert site.listed()["last_progress_ms"] > 0
    d.queue("jobs").put("last")
    assert up.wait(60) == 0 and "no progress" not in site.output


def test_a_handoff_runs_new_code_and_a_successor_that_fails_changes_nothing(site, d):
    site.flow(LEADER, "standby = 1")
    site.start()
    pid, role, generation = holder(d)
    for program, keys, cause in [
        ("sys.exit('bad build')", [], "exit 1: bad build"),
        (LEADER, ["cores = 4096"], "4096"),
        (LEADER, ["cores = []"], "line 3"),
    ]:
        site.flow(program, *keys)
        refused = site.run("flow", "restart", "a")
        assert refused.returncode == 1 and cause in refused.stderr
        assert site.settled(state="running")["pid"] == pid
    site.flow(LEADER.replace('"holder"', 'os.environ["KEY"]'), 'env = { KEY = "new" }', "standby = 1")
    assert site.run("flow", "restart", "a").returncode == 0
    heir = until(lambda: d.get("new"))
    assert not is_alive(pid) and heir[1] == role + 1 and heir[2] > generation
    send(site.settled(standbys=1)["pid"])
    until(lambda: d.get("new")[1] == role + 2)
    assert "no supervisor runs flow b" in site.run("flow", "restart", "b").stderr


def test_a_handoff_lets_a_worker_finish_its_job(site, d):
    site.flow(
        """
        def work(job, tx):
            print("doing", job.payload)
            while not os.path.exists("asked"):
                time.sleep(0.01)
            time.sleep(0.5)
        import threading
        threading.Thread(target=d.queue("jobs").work, args=(work,)).start()
        d.queue("idle").work(work)
        """
    )
    key = d.queue("jobs").put("this")
    site.start()
    until(lambda: "doing" in site.output)
    restart = site.start("flow", "restart", "a")
    site.settled(state="handoff")
    time.sleep(1.5)
    site.write("asked", "")
    assert restart.wait(60) == 0
    d.queue("jobs").result(key, timeout=60)
    assert site.output.count("doing") == 1


@pytest.mark.parametrize("dies", ["before", "after"])
def test_a_dead_process_keeps_no_role_or_job_across_a_restart(daemon, d, dies):
    program = """if True:
        import sys, time, smpdc
        d = smpdc.open("test", socket=sys.argv[1])
        with d.lead("main", ttl=3600):
            d.queue("jobs").work(lambda *_: (print(flush=True), time.sleep(1000)), lease=3600)
    """
    d.queue("jobs").put("this")
    with subprocess.Popen([sys.executable, "-c", program, daemon.socket], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGSTOP)
            daemon.kill()
            if dies == "after":
                daemon.start()
                with pytest.raises(smpdc.Held), d.lead("main", timeout=0.1):
                    pass
        finally:
            process.kill()
    if dies == "before":
        daemon.start()
    with d.lead("main", timeout=0 if dies == "before" else 60):
        assert d.queue("jobs").work(lambda *_: None, jobs=1, idle=0) == 1


@pytest.mark.parametrize("driver", ["d.run(steps, id='r')", "d.start(steps, id='r'); d.serve(idle=0.5)"])
def test_a_handoff_stops_a_workflow_between_two_steps(site, d, driver):
    site.flow(
        f"""
        def step(number):
            print("step", number, "by", os.environ["SMPDC_FLOW_GENERATION"])
            time.sleep(0.1)
        @d.workflow
        def steps(run):
            for number in range(1000):
                run.step(step, number, at_most_once=True)
        {driver}
        """
    )
    site.start()
    until(lambda: "step 1 " in site.output)
    assert site.run("flow", "restart", "a").returncode == 0
    until(lambda: "by 2" in site.output)
    numbers = [int(number) for number in re.findall(r"step (\d+)", site.output)]
    assert numbers == list(range(len(numbers))) and "stop_timeout" not in site.output


@pytest.mark.parametrize("work", ["d.progress()", "d.commit(add={'n': 1})"])
def test_a_successor_that_takes_no_role_gets_ready_all_the_same(site, d, work):
    loop = f"print('working')\nwhile True: {work}"
    site.flow(loop if "progress" in work else LEADER)
    site.start()
    until(lambda: site.listed().get("last_progress_ms"))
    site.flow(loop)
    assert site.run("flow", "restart", "a").returncode == 0 and site.settled()["generation"] == 2


def test_a_stopped_standby_is_passed_over(site, d):
    site.flow(LEADER, "standby = 1")
    up, (pid, *_) = site.start(), holder(d)
    site.settled(standbys=1)
    (standby,) = {child for keeper in children_of(up.pid) for child in children_of(keeper)} - {pid}
    send(standby, signal.SIGSTOP)
    until(lambda: "standbys" not in site.listed())
    send(pid)
    assert holder(d, other_than=pid)[0] != standby


def test_a_flow_that_finishes_during_a_handoff_does_not_run_again(site, d):
    site.flow(
        "print('started')\nwhile not d.get('done'): time.sleep(0.01)",
        "[flows.b]",
        'command = ["sleep", "1000"]',
    )
    site.start()
    until(lambda: "started" in site.output)
    site.flow("time.sleep(1000)")
    restart = site.start("flow", "restart", "a")
    until(lambda: site.listed()["state"] == "handoff" and site.listed()["generation"] == 1)
    d.commit(put={"done": True})
    assert restart.wait(60) == 1 and site.listed()["state"] == "succeeded"
