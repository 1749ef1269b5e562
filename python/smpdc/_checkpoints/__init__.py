"""Checkpoints of several ranks, each whole or not there.

`handle` is what a program calls. Each of its `parts` gives a `tree` of arrays, which `staging` copies. A `writer` then
stores what has changed (`packing`, `depot`), keeps the `series` of keys, feeds a `mirror` and holds up the process's
`ending`. `reading` finds a sound checkpoint, whose `files` give each rank its `sharding` of the arrays.
"""

from .handle import Checkpoints, Options, Restoration

__all__ = ["Checkpoints", "Options", "Restoration"]
