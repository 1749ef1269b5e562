"""Under a supervisor, SIGTERM ends the process only between pieces of work, so that a handoff repeats none."""

import os
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from ._transport.link import Runtime

IS_SUPERVISED = "SMPDC_SUPERVISOR" in os.environ
is_asked = False
_in_hand: set[object] = set()
_is_inside = ContextVar("smpdc_is_inside_work", default=False)


def listen() -> None:
    """Only the main thread can, and the program's own handler goes first."""
    is_main = threading.current_thread() is threading.main_thread()
    if IS_SUPERVISED and is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _ask)


@asynccontextmanager
async def work(runtime: Runtime, *, has_begun: bool = False) -> AsyncIterator[None]:
    """Once the process is asked to finish, nothing enters this block, and nothing goes on after it."""
    if _is_inside.get():
        yield
        return
    _in_hand.add(mark := object())
    outside = _is_inside.set(True)
    try:
        if has_begun or not is_asked:
            yield
    finally:
        _is_inside.reset(outside)
        _in_hand.discard(mark)
        _end_if_idle()
    while is_asked and not has_begun:
        await runtime.sleep(1)


def _ask(*_: object) -> None:
    global is_asked
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    is_asked = True
    _end_if_idle()


def _end_if_idle() -> None:
    if is_asked and not _in_hand:
        with suppress(Exception):
            sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGTERM)


def _forget_parent() -> None:
    global is_asked
    is_asked = False
    _in_hand.clear()
    if signal.getsignal(signal.SIGTERM) == _ask:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_parent)
