"""Locks that a forked child finds free, since the thread that held one does not exist there."""

import os
import threading
import weakref
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        # As the standard library's logging does with its own.
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_all)
