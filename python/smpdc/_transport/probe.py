"""Telling a frozen daemon from a slow request.

A request may rightly take long, and may hold up those behind it. So a silent daemon is asked for its status on
another connection, and is frozen only if it does not answer there either.
"""

import select
import socket
import weakref

from .paths import connect

_QUESTION = b'{"jsonrpc":"2.0","id":0,"method":"daemon.status","params":{}}\n'


class Probe:
    """Hangs up with its last reference."""

    def __init__(self, path: str) -> None:
        self._socket: socket.socket | None = None
        self._is_backlog_full = False
        try:
            asking = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            weakref.finalize(self, asking.close).atexit = False
            connect(asking, path)
            asking.send(_QUESTION, socket.MSG_NOSIGNAL)
            self._socket = asking
        except OSError as error:
            # Any other failure says nothing about the daemon.
            self._is_backlog_full = isinstance(error, BlockingIOError)

    def is_unanswered(self) -> bool:
        if self._socket is None:
            return self._is_backlog_full
        answer = select.poll()
        answer.register(self._socket, select.POLLIN)
        return not answer.poll(0)

    def is_open(self) -> bool:
        """Whether its answer may still come."""
        return self._socket is not None and self.is_unanswered()
