"""How long a flow is without a holder: from SIGKILL until its standby's first commit is durable."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import smpdc
from smpdc.testing import Daemon

KILLS = 40
HOLDER = """
import os, time, smpdc
with smpdc.open("bench") as d, d.lead("holder"):
    d.commit(put={"pid": os.getpid()})
    time.sleep(3600)
"""


def bench_failover(directory: str) -> None:
    with Daemon(directory=directory) as daemon, tempfile.TemporaryDirectory() as folder:
        Path(folder, "holder.py").write_text(HOLDER)
        command = [os.environ.get("SMPDC_BIN", "smpdc"), "run", "--socket", daemon.socket, "--flow", "bench"]
        command += ["--standby", "1", sys.executable, f"{folder}/holder.py"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as supervisor:
            try:
                with smpdc.open("bench", socket=daemon.socket) as d:
                    times = sorted(_kill_holders(d))
            finally:
                supervisor.terminate()
    median, slowest = statistics.median(times) * 1000, times[-1] * 1000
    print(
        f"From SIGKILL to a standby's first commit: median {median:.1f} ms, slowest of {KILLS} {slowest:.1f} ms"
    )


def _kill_holders(d: smpdc.Domain) -> list[float]:
    holders = d.watch("pid")
    times: list[float] = []
    pid = next(holders).value
    for _ in range(KILLS):
        while not (it := d.call("flow.list")["supervised"][0]["report"]).get("standbys") or it.get(
            "restarts", 0
        ) < len(times):
            time.sleep(0.02)
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        pid = next(holders).value
        times.append(time.perf_counter() - start)
    return times
