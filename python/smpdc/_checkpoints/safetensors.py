"""The safetensors format, with these entries of ours in the header's metadata.

smpdc   the format: 1 has every array in the file, and 2 may have them elsewhere
tree    the part's containers and plain values as JSON, with the names of its arrays
index   each array's `dtype`, `shape`, `bytes` and `hash` (16 bytes of SHA-256). One that lies elsewhere has its
        `blob`, its `offset`, and the blob's size as `within`. A rank's piece has its corner `at` and the `whole` shape.
files   text that goes with the part, such as `config.json`
"""

import json
import sys
from collections.abc import Mapping
from typing import Any

from .._transport.link import Fields

FORMAT = "2"
LENGTH_BYTES = 8
ALIGNMENT = 64
# By the name that NumPy and torch both use.
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}


def is_torch(thing: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(thing, torch.Tensor)


def is_numpy(thing: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(thing, (numpy.ndarray, numpy.generic))


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_torch(array) else str(array.dtype.name)


def item_bytes(array: Any) -> int:
    return int(array.element_size() if is_torch(array) else array.itemsize)


def item_count(array: Any) -> int:
    return int(array.numel() if is_torch(array) else array.size)


def head(index: Mapping[str, Fields], tree: object, files: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and in their order the offsets of the arrays that are in no other `blob`."""
    texts = {"tree": tree, "index": index, "files": files}
    metadata = {name: json.dumps(it, separators=(",", ":")) for name, it in texts.items()}
    header: Fields = {"__metadata__": {"format": "pt", "smpdc": FORMAT, **metadata}}
    starts, end = {}, 0
    # The format allows no gaps, so it is the order that aligns each array.
    for name in sorted(
        (name for name in index if "blob" not in index[name]), key=lambda it: -_alignment(index[it])
    ):
        entry, starts[name] = index[name], end
        shape, end = entry["shape"], end + entry["bytes"]
        # It counts 4-bit floats, where torch counts pairs of them.
        shape = [*shape[:-1], 2 * (shape or [1])[-1]] if entry["dtype"] == "F4" else shape
        header[name] = {"dtype": entry["dtype"], "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    start = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return start, {name: len(start) + offset for name, offset in starts.items()}


def _alignment(entry: Fields) -> int:
    return int(min(8, entry["bytes"] & -entry["bytes"]) or 8)
