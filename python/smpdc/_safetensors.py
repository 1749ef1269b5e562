"""A tree of tensors and plain values as a safetensors file. The tree's shape goes in its metadata, as JSON."""

import json
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._buffers import Mapped
from ._errors import Invalid

_FORMAT = "1"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
# By the name that NumPy and torch both use.
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _DTYPES.items()}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    source: Any
    dtype: str
    is_torch: bool

    @property
    def item_bytes(self) -> int:
        return int(self.source.element_size() if self.is_torch else self.source.itemsize)

    @property
    def bytes(self) -> int:
        return self.item_bytes * int(self.source.numel() if self.is_torch else self.source.size)


class Image:
    """The layout of a tree. Its tensors are only read by `write`."""

    def __init__(self, what: str, tree: object) -> None:
        self._what = what
        self._tensors: dict[str, _Tensor] = {}
        shape = json.dumps(self._describe(tree, ""), separators=(",", ":"))
        header: dict[str, Any] = {"__metadata__": {"format": "pt", "smpdc": _FORMAT, "tree": shape}}
        self._offsets: list[tuple[_Tensor, int]] = []
        end = 0
        # The format allows no gaps, so it is the order that aligns each tensor.
        for tensor in sorted(self._tensors.values(), key=lambda tensor: -tensor.item_bytes):
            self._offsets.append((tensor, end))
            start, end = end, end + tensor.bytes
            header[tensor.name] = {
                "dtype": _DTYPES[tensor.dtype],
                "shape": list(tensor.source.shape),
                "data_offsets": [start, end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
        self._head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self.size = len(self._head) + end

    def write(self, buffer: Mapped) -> None:
        buffer.memory[: len(self._head)] = self._head
        for tensor, start in self._offsets:
            source, offset = tensor.source, len(self._head) + start
            if tensor.is_torch:
                buffer.torch(source.dtype, source.shape, offset=offset).copy_(source.detach())
            else:
                buffer.numpy(tensor.dtype, source.shape, offset=offset)[...] = source

    def _describe(self, node: Any, path: str) -> object:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch is not None and isinstance(node, torch.Tensor):
            if hasattr(node, "to_local") or node.layout != torch.strided:
                raise self._refusal(path, "a sharded or sparse tensor; pass its to_local() or to_dense()")
            return {"torch": self._add(path, node, str(node.dtype).removeprefix("torch."), True)}
        if numpy is not None and isinstance(node, numpy.ndarray | numpy.generic):
            kind = "numpy" if isinstance(node, numpy.ndarray) else "scalar"
            return {kind: self._add(path, node, node.dtype.name, False)}
        if node is None or isinstance(node, str | int | float):
            return node
        if isinstance(node, bytes):
            return {"bytes": node.hex()}
        below = f"{path}." if path else ""
        if isinstance(node, Mapping):
            kind = {OrderedDict: "ordered", Counter: "counter"}.get(type(node), "dict")
            items = [[self._describe(key, path), self._describe(node[key], f"{below}{key}")] for key in node]
            # A torch module keeps the versions of its layers there.
            return {kind: items, "versions": self._describe(getattr(node, "_metadata", None), path)}
        for kind, sequence in _SEQUENCES.items():
            if isinstance(node, sequence):
                return {kind: [self._describe(item, f"{below}{at}") for at, item in enumerate(node)]}
        raise self._refusal(path, f"a {type(node).__name__}; checkpoints hold tensors and plain values only")

    def _add(self, path: str, source: Any, dtype: str, is_torch: bool) -> str:
        if dtype not in _DTYPES:
            raise self._refusal(path, f"of dtype {dtype}, which safetensors does not have")
        name = path or "value"
        while name in self._tensors or name == "__metadata__":
            name += "_"
        self._tensors[name] = _Tensor(name, source, dtype, is_torch)
        return name

    def _refusal(self, path: str, cause: str) -> TypeError:
        return TypeError(f"cannot save {self._what}: {path or 'its state'} is {cause}")


def read(file: Mapped, copy: bool) -> Any:
    """The tree of an `Image`. Without `copy` its tensors are views of the file."""
    start = _LENGTH_BYTES + int.from_bytes(file.memory[:_LENGTH_BYTES], "little")
    try:
        header = json.loads(bytes(file.memory[_LENGTH_BYTES:start]))
        version, shape = header["__metadata__"]["smpdc"], json.loads(header["__metadata__"]["tree"])
    except (ValueError, KeyError, TypeError):
        raise Invalid("the blob is not part of a checkpoint") from None
    if version != _FORMAT:
        raise Invalid(f"the checkpoint has format {version!r}; upgrade the smpdc package")

    def tensor(kind: str, name: str) -> Any:
        about = header[name]
        dtype, offset = _DTYPE_NAMES[about["dtype"]], start + about["data_offsets"][0]
        if kind == "torch":
            import torch

            view = file.torch(getattr(torch, dtype), about["shape"], offset=offset)
            return view.clone() if copy else view
        view = file.numpy(dtype, about["shape"], offset=offset)
        return view[()] if kind == "scalar" else view.copy() if copy else view

    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind, content = next(iter(node.items()))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(build, content))
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({build(key): build(item) for key, item in content})
            if node["versions"] is not None and kind == "ordered":
                mapping._metadata = build(node["versions"])
            return mapping
        return bytes.fromhex(content) if kind == "bytes" else tensor(kind, content)

    return build(shape)
