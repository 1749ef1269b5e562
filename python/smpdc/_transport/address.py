"""Which daemon a handle uses, and what happens when that is not there."""

import os
import subprocess
import threading
import time
from pathlib import Path

from .._errors import Denied, Error, Invalid, NotFound, Unavailable
from .link import Runtime
from .paths import find_program
from .threads import ThreadTask

_SYSTEM_SOCKET = "/run/smpdc/smpdc.sock"
_SOCKET_NAME = "smpdc.sock"
# So that a handle which keeps trying in the background does not keep starting processes.
_FAILURE_STANDS_SECONDS = 1.0


class Address:
    """The socket of a daemon that somebody else runs."""

    # How long opening a domain waits out an outage, at the least.
    opening_seconds = 0.0

    def __init__(self, socket: str) -> None:
        self.socket = socket

    def opened(self) -> None:
        """The domain is open."""

    def absence(self, error: OSError) -> Error:
        """What to raise for a connection that could not be made."""
        if isinstance(error, PermissionError):
            return Denied(
                f"this user may not use {self.socket}; join the socket's group, or run your own `smpdc serve`"
            )
        return Unavailable(
            f"no smpdc daemon answers at {self.socket} ({error.strerror or error}); start one with "
            "`smpdc serve`, set SMPDC_SOCKET to the socket of one that runs, or keep the store in a folder "
            'with smpdc.open(..., data="./state")'
        )

    async def wait_for_start(self, runtime: Runtime) -> None:
        """Raises if the daemon was to be started, and could not be."""


class Folder(Address):
    """A store whose daemon is started whenever it is missed. The program settles who starts it."""

    # A daemon that is just stopping hangs up on newcomers.
    opening_seconds = 30.0

    def __init__(self, path: str, *, create: bool) -> None:
        super().__init__(os.path.join(path, _SOCKET_NAME))
        self._path = path
        self._creates = create
        self._if_no_store: type[Error] = NotFound
        self._starting: ThreadTask[None] | None = None
        self._failure: tuple[type[Error], str, float] | None = None

    def opened(self) -> None:
        # A store that is deleted from now on must not come back empty.
        self._creates, self._if_no_store = False, Unavailable

    def absence(self, error: OSError) -> Error:
        if isinstance(error, PermissionError):
            return Denied(f"this user may not use the folder {self._path}; choose one of your own")
        if failure := self._recent_failure():
            return failure
        if self._starting is None or self._starting.done():
            # An interpreter that is ending starts no thread.
            self._starting = ThreadTask(self._start(), at_once=not threading.main_thread().is_alive())
        return Unavailable(f"the daemon of {self._path} does not answer yet ({error.strerror or error})")

    async def wait_for_start(self, runtime: Runtime) -> None:
        if (starting := self._starting) is not None and not starting.done():
            await runtime.wait_for(starting.ended)
        if failure := self._recent_failure():
            raise failure

    def _recent_failure(self) -> Error | None:
        kind, message, until = self._failure or (Error, "", 0.0)
        return kind(message) if time.monotonic() < until else None

    async def _start(self) -> None:
        kind: type[Error] = Unavailable
        try:
            cause, has_no_store = self._run_starter()
            kind = self._if_no_store if has_no_store else kind
        except (OSError, Unavailable) as error:
            cause = str(error)
        if cause:
            message = f"cannot start the daemon of {self._path}: {cause}"
            self._failure = kind, message, time.monotonic() + _FAILURE_STANDS_SECONDS

    def _run_starter(self) -> tuple[str, bool]:
        """What went wrong, if anything, and whether that is the lack of a store."""
        command = [find_program(), "start-folder", *["--create"] * self._creates, self._path]
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=False, start_new_session=True
        )
        cause = ended.stderr.decode(errors="replace").strip().removeprefix("smpdc: ")
        # One that was killed says nothing, and is run again.
        return cause if ended.returncode >= 0 else "", ended.returncode == os.EX_NOINPUT


def locate(
    socket: str | os.PathLike[str] | None, data: str | os.PathLike[str] | None, *, create: bool
) -> Address:
    """Either argument overrides both variables."""
    both = "socket= and data="
    if socket is None and data is None:
        socket, data = os.environ.get("SMPDC_SOCKET") or None, os.environ.get("SMPDC_DATA") or None
        both = "SMPDC_SOCKET and SMPDC_DATA"
    elif data is not None:
        data = os.path.expanduser(data)
    if data is None:
        return Address(_default_socket() if socket is None else os.fspath(socket))
    if not data or "\0" in os.fspath(data):
        raise Invalid(f'data={data!r} is no path; name a folder, such as "./state"')
    folder = Folder(os.path.realpath(data), create=create)
    if socket is not None and os.path.realpath(socket) != folder.socket:
        raise Invalid(f"{both} may name different daemons; keep one of them")
    return folder


def _default_socket() -> str:
    """This user's daemon if it has a socket, else the system's."""
    directories = (os.environ.get("XDG_RUNTIME_DIR", ""), os.environ.get("XDG_STATE_HOME", ""))
    base = next(filter(os.path.isabs, directories), os.path.expanduser("~/.local/state"))
    own = Path(base, "smpdc", _SOCKET_NAME)
    return str(own) if os.geteuid() != 0 and os.path.exists(own) else _SYSTEM_SOCKET
