"""Finding the program, and reaching a socket by any path."""

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from .._errors import Unavailable

_SOCKET_PATH_BYTES_MAX = 107


def connect(client: socket.socket, path: str) -> None:
    """However long the path of the socket's directory is."""
    if len(os.fsencode(path)) <= _SOCKET_PATH_BYTES_MAX:
        return client.connect(path)
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        return client.connect(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.close(directory)


def find_program(named: str | os.PathLike[str] | None = None) -> str:
    """`named`, else `SMPDC_BIN`, else the one that was installed with this package, else the one on the path."""
    if named := named or os.environ.get("SMPDC_BIN"):
        if found := shutil.which(named):
            return os.path.abspath(found)
        raise Unavailable(f"cannot find the program {named}; put the path of smpdc in SMPDC_BIN")
    if found := next(filter(None, map(shutil.which, [*_installed(), "smpdc"])), None):
        return os.path.abspath(found)
    raise Unavailable("cannot find the program smpdc; install the wheel, or put its path in SMPDC_BIN")


def _installed() -> list[str]:
    from importlib import metadata  # Only now, as it is slow to import.

    # `pip install --target` puts it here, and records another place.
    places = [str(Path(__file__).parents[2] / "bin/smpdc")]
    with suppress(metadata.PackageNotFoundError):
        places += [str(file.locate()) for file in metadata.files("smpdc") or () if file.name == "smpdc"]
    return places
