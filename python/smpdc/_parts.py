"""The things that a checkpoint holds, and how each gives and takes its state."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._values import check_name


@dataclass(frozen=True, slots=True)
class Part:
    get: Callable[[], object]
    set: Callable[[Any], object]
    # A torch module copies into its own parameters. Anything else may keep the tensors that it is given.
    keeps_tensors: bool = True


def parts_of(things: dict[str, object]) -> dict[str, Part]:
    return {
        check_name("a part's name", name): _part(name, thing)
        for name, thing in things.items()
        if thing is not None
    }


def _part(name: str, thing: Any) -> Part:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return Part(thing.state_dict, thing.load_state_dict, not hasattr(thing, "named_parameters"))
    if isinstance(thing, dict):
        return Part(lambda: thing, lambda state: _refill(thing, state))
    if isinstance(thing, random.Random):
        return Part(thing.getstate, thing.setstate)
    if hasattr(thing, "bit_generator"):
        bits = thing.bit_generator
        return Part(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if hasattr(thing, "get_state") and hasattr(thing, "set_state"):
        return Part(thing.get_state, thing.set_state)
    raise TypeError(
        f"cannot checkpoint {name}, a {type(thing).__name__}: pass a dict, a random generator, or an object with "
        "state_dict() and load_state_dict(), such as torchdata's StatefulDataLoader in place of a DataLoader"
    )


def _refill(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    target.clear()
    target.update(state)


class GlobalGenerators:
    """Those of Python, and of NumPy, torch and CUDA where the program uses them."""

    def state_dict(self) -> dict[str, object]:
        state: dict[str, object] = {"python": random.getstate()}
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            state["numpy"] = numpy_random.get_state(legacy=False)
        if (torch := sys.modules.get("torch")) is not None:
            state["torch"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        if "numpy" in state:
            import numpy

            numpy.random.set_state(state["numpy"])
        if "torch" in state:
            import torch

            torch.set_rng_state(state["torch"])
            if "cuda" in state:
                torch.cuda.set_rng_state(state["cuda"])
