"""Running `smpdc up` and its kin for a test."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

BINARY = os.path.abspath(os.environ["SMPDC_BIN"])


def until(find, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "still not so"
        time.sleep(0.01)
    return found


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def children_of(pid):
    with suppress(OSError):
        return [
            int(it)
            for task in Path(f"/proc/{pid}/task").iterdir()
            for it in (task / "children").read_text().split()
        ]
    return []


def send(pid, how=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, how)


class Site:
    """A folder with a flows file, and a daemon."""

    def __init__(self, daemon, folder):
        self.daemon, self.folder, self.supervisors = daemon, folder, []
        path = f"{Path(sys.executable).parent}:{Path(BINARY).parent}:{os.environ['PATH']}"
        self.variables = {**os.environ, "SMPDC_SOCKET": daemon.socket, "PATH": path}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for supervisor in self.supervisors:
            supervisor.kill()
            supervisor.wait()
        if failure:
            print(self.output)

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def flow(self, program, *keys):
        """The file gets one flow, `a`, which runs `program` with the test's domain open."""
        prelude = "import os, signal, sys, time, smpdc\nd = smpdc.open('test', wait=30)\n"
        self.write("a.py", prelude + textwrap.dedent(program))
        self.write("flows.toml", "\n".join(["[flows.a]", 'command = ["python", "a.py"]', *keys]))

    def start(self, *arguments):
        with (self.folder / "output").open("ab") as output:
            options = {"cwd": self.folder, "env": self.variables, "stdout": output, "stderr": output}
            self.supervisors.append(subprocess.Popen([BINARY, *(arguments or ["up"])], **options))
        return self.supervisors[-1]

    def run(self, *arguments, **options):
        options = {"cwd": self.folder, "env": self.variables, "capture_output": True, "text": True, **options}
        return subprocess.run([BINARY, *arguments], check=False, timeout=90, **options)

    @property
    def output(self):
        with suppress(FileNotFoundError):
            return (self.folder / "output").read_text(errors="replace")
        return ""

    def listed(self, name="a"):
        """What is known of a flow's process and of its supervision, together."""
        listed = json.loads(self.run("flow", "list", "--json").stdout or '{"flows": []}')
        parts = listed["flows"] + [it["report"] for it in listed.get("supervised", ())]
        return {field: value for it in parts if it["flow"] == name for field, value in it.items()}

    def settled(self, name="a", **fields):
        """Waits until it has a process, and these fields."""
        return until(lambda: "pid" in (it := self.listed(name)) and fields.items() <= it.items() and it)
