import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from supervising import Site, children_of, send, until

import smpdc

EXAMPLES = Path(__file__).parents[2] / "examples"
FAULTS = [f"{how} the {whom}" for how in ("kill", "stop") for whom in ("daemon", "supervisor")]
FAULTS += ["kill a process", "pause a process"]


def output_of(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


def disturb(site, chaos, up, flows, faults, position):
    """Each fault comes once the job has got further. Returns the supervisor."""
    for fault in chaos.sample(faults, len(faults)):
        reached = position()
        until(lambda: position() > reached or up.poll() is not None)  # noqa: B023
        assert up.poll() is None, "the job has ended too soon for the test"
        pid, pause = site.listed(chaos.choice(flows)).get("pid"), chaos.uniform(0.1, 0.5)
        if fault == "kill the daemon":
            site.daemon.restart()
        elif fault == "stop the daemon":
            with site.daemon.frozen():
                time.sleep(pause)
        elif fault == "kill the supervisor":
            up.kill()
            up = site.start()
        elif fault == "stop the supervisor":
            up.send_signal(signal.SIGSTOP)
            time.sleep(pause)
            up.send_signal(signal.SIGCONT)
        elif pid is not None:
            victim = chaos.choice([pid, *children_of(pid)])
            send(victim, signal.SIGKILL if fault == "kill a process" else signal.SIGSTOP)
            if fault == "pause a process":
                time.sleep(pause)
                send(victim, signal.SIGCONT)
    return up


def test_training(daemon, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(EXAMPLES / "training", tmp_path, dirs_exist_ok=True)
    flows = (tmp_path / "flows.toml").read_text()
    with Site(daemon, tmp_path) as site, smpdc.open("training", socket=daemon.socket) as d:
        cores = min(2, d.call("topology.get")["summary"]["cores"])
        site.write("flows.toml", flows := flows.replace("cores = 2", f"cores = {cores}"))
        # Without the last two, the torchrun of Debian 12 fails on its own Python.
        site.variables |= {"STEPS": "600", "PET_REDIRECTS": "2", "PET_TEE": "2"}
        up = disturb(
            site,
            random.Random(1),
            site.start(),
            ["train"],
            FAULTS,
            lambda: max(d.checkpoints().steps(), default=0),
        )
        assert up.wait(300) == 0
        d.destroy()
        site.write("flows.toml", flows.replace("standby = 1", ""))
        assert site.start().wait(300) == 0
        disturbed, undisturbed = re.findall(r"train \| weights (\S+)", site.output)
        assert disturbed == undisturbed


def test_agent():
    output = output_of("agent.py")
    assert output.count("searching") == 5 and "killed" in output and "charged once: 645" in output


@pytest.mark.parametrize("seed", range(int(os.getenv("PIPELINE_SEEDS", "1"))))
def test_pipeline(daemon, tmp_path, seed):
    shutil.copytree(EXAMPLES / "pipeline", tmp_path, dirs_exist_ok=True)
    with Site(daemon, tmp_path) as site, smpdc.open("logs", socket=daemon.socket) as d:
        site.write("flows.toml", (tmp_path / "flows.toml").read_text().replace('"1m"', '"3s"'))
        site.variables["LINES_IN_LOG"] = "3000"
        faults = [*FAULTS, "kill a process", "kill a process", "stop a process"]
        up = disturb(
            site,
            random.Random(seed),
            site.start(),
            ["read", "parse", "total"],
            faults,
            lambda: d.get("lines", 0),
        )
        assert up.wait(300) == 0 and "report | all 3000 lines counted once" in site.output


def test_cooperate():
    output = output_of("cooperate.py")
    assert "the winner is mirror" in output and "the sum is 1.6449" in output
