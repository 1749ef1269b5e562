"""A private daemon for your own tests."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from ._errors import BadState, Unavailable
from ._transport.address import Address
from ._transport.paths import find_program
from ._transport.session import Session
from ._transport.threads import Threads, run

__all__ = ["Daemon"]

_START_SECONDS = 60.0


class Daemon:
    """Runs `smpdc serve` on a temporary store until it is closed. Pass its `socket` to `smpdc.open`.

    The program is `binary`, else `SMPDC_BIN`, else the package's own, else `smpdc` on the path.
    `config` is the text of its TOML file. The store, `data`, is made inside `directory`, or the
    system's temporary one.
    """

    def __init__(
        self,
        *,
        binary: str | os.PathLike[str] | None = None,
        config: str = "",
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        program = find_program(binary)
        self._processes: list[subprocess.Popen[bytes]] = []
        # Apart from the store, whose path may be too long for a socket.
        self._files = Path(tempfile.mkdtemp(prefix="smpdc-"))
        directories = [self._files]
        self._close = weakref.finalize(self, _clean_up, os.getpid(), self._processes, directories)
        directories.append(Path(tempfile.mkdtemp(prefix="smpdc-", dir=directory)).absolute())
        self.socket = str(self._files / "socket")
        self.data = str(directories[1] / "data")
        (self._files / "config.toml").write_text(config, encoding="utf-8")
        self._command = [program, "serve", "--socket", self.socket]
        self._command += ["--data", self.data, "--config", str(self._files / "config.toml")]
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def log(self) -> str:
        """What the daemon has printed."""
        return (self._files / "log").read_text(encoding="utf-8", errors="replace")

    def start(self) -> None:
        """Starts it again on the same store, and returns once it answers."""
        if self._processes or not self._close.alive:
            raise BadState("the daemon is running already, or closed")
        with (self._files / "log").open("ab") as log:
            process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._processes.append(process)
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            session = Session(Threads(), Address(self.socket), "", patience=0.02, attempts=1)
            try:
                with suppress(Unavailable):
                    run(session.call("daemon.status", {}))
                    return
            finally:
                session.close()
        self.kill()
        raise Unavailable(f"the daemon did not start: {self.log.strip()}")

    def kill(self) -> None:
        """Ends it as a crash would."""
        _end(self._processes, signal.SIGKILL)

    def stop(self) -> None:
        """Ends it cleanly."""
        _end(self._processes, signal.SIGTERM)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Stops it for the block, as a debugger or a paused container would."""
        (process,) = self._processes
        process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def restart(self) -> None:
        """Kills it and starts it again."""
        self.kill()
        self.start()

    def close(self) -> None:
        """Kills it and deletes its store."""
        self._close()


def _end(processes: list[subprocess.Popen[bytes]], how: signal.Signals) -> None:
    while processes:
        process = processes.pop()
        process.send_signal(how)
        process.wait()


def _clean_up(owner_pid: int, processes: list[subprocess.Popen[bytes]], directories: list[Path]) -> None:
    if os.getpid() == owner_pid:
        _end(processes, signal.SIGKILL)
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
