"""Where each tensor lies in a weight file. Free of torch, and no code in a file is ever run."""

import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from npu.config.config_file import ModelError, refuse_placeholder

ITEM_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "I8": 1, "I32": 4, "I64": 8}
_LONGEST_HEADER_BYTES = 100_000_000  # the format's own limit
_STORAGES = {
    "FloatStorage": "F32",
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "IntStorage": "I32",
}
_AGAIN = "was its download cut short? Download it again"


class Entry(msgspec.Struct, frozen=True):
    kind: str = msgspec.field(name="dtype")
    shape: tuple[int, ...]
    # From the start of the file, once `read_header` has returned it.
    data_offsets: tuple[int, int]


def read_header(path: Path, fd: int) -> dict[str, Entry]:
    """Raises ModelError for a file that is malformed or cut short."""
    try:
        refuse_placeholder(path, os.pread(fd, 256, 0))
        size = os.fstat(fd).st_size
        entries = _read_zip(fd) if path.suffix == ".bin" else _read_safetensors(fd, size)
        for name, entry in entries.items():
            (begin, end), item = entry.data_offsets, ITEM_BYTES.get(entry.kind)
            if not 0 <= begin <= end <= size:
                raise ValueError(f"it ends before {name} does; {_AGAIN}")
            if item and end - begin != math.prod(entry.shape) * item:
                raise ValueError(f"{end - begin} bytes do not suit the shape of {name}")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    return entries


def _read_safetensors(fd: int, size: int) -> dict[str, Entry]:
    start = 8 + int.from_bytes(os.pread(fd, 8, 0), "little")
    if not 8 < start <= min(size, _LONGEST_HEADER_BYTES):
        raise ValueError(f"it does not begin with a safetensors header; {_AGAIN}")
    header = msgspec.json.decode(os.pread(fd, start - 8, 8), type=dict[str, object])
    header.pop("__metadata__", None)
    entries = {}
    for name, entry in msgspec.convert(header, dict[str, Entry]).items():
        begin, end = entry.data_offsets
        if begin < 0:
            raise ValueError(f"{name} begins inside the header")
        entries[name] = Entry(entry.kind, entry.shape, (start + begin, start + end))
    return entries


def _read_zip(fd: int) -> dict[str, Entry]:
    """torch.save writes an uncompressed zip: a pickle that describes tensors, and their bytes."""
    try:
        with open(fd, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            with archive.open(members["data.pkl"]) as pickled:
                views = _Descriptions(pickled).load()
        return {
            name: view.entry(name, _data_offset(fd, members[f"data/{view.storage}"]))
            for name, view in views.items()
            if isinstance(view, _View)
        }
    except zipfile.BadZipFile:
        raise ValueError(f"it is not a whole archive of torch.save; {_AGAIN}") from None
    except (pickle.UnpicklingError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise ValueError(f"it does not hold plain tensors: {error}") from None


def _data_offset(fd: int, member: zipfile.ZipInfo) -> int:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its tensors are compressed; save the model as safetensors")
    # A member's own header is 30 bytes, which end with the lengths of two fields that follow.
    lengths: tuple[int, ...] = struct.unpack("<HH", os.pread(fd, 4, member.header_offset + 26))
    return member.header_offset + 30 + sum(lengths)


class _View(NamedTuple):
    kind: str
    storage: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def entry(self, name: str, offset: int) -> Entry:
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if size > 1 and stride != math.prod(self.shape[axis + 1 :]):
                raise ValueError(f"{name} is not contiguous; save the model as safetensors")
        item = ITEM_BYTES.get(self.kind, 0)
        begin = offset + self.first * item
        return Entry(self.kind, self.shape, (begin, begin + math.prod(self.shape) * item))


class _Descriptions(pickle.Unpickler):
    """An unpickler that imports nothing. It has stand-ins for what a dict of tensors needs."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, *place: _View(storage[1], storage[2], *place[:3])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name.endswith("Storage"):
                return _STORAGES.get(name, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and Vigil runs no such code")

    def persistent_load(self, storage: Any) -> Any:
        """("storage", its kind, its name in the archive, its device, its length)"""
        return storage
