"""A checkpoint's tensors by name, each checked against the shape that config.json implies."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from npu.backends.base import Norm, Projection
from npu.spec import ModelError, ModelSpec, weight_files
from npu.tensor_file import TensorFile

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Older checkpoints carry these buffers, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_pos_emb.inv_freq", ".position_ids")


class Checkpoint:
    """One part of a model: the tensors whose names begin with one of `only` and none of `without`.

    Only what is asked for is ever read, and safetensors files hold no code. Raises ModelError for
    a missing or misshapen tensor.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tick: Callable[[str], None],
        *,
        only: tuple[str, ...] = ("",),
        without: tuple[str, ...] = (),
    ) -> None:
        self._spec = spec
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._tick = tick
        self._files = {
            name: file
            for name, file in self._open().items()
            if name.startswith(only) and not name.startswith(without)
        }
        self._unread = {name for name in self._files if not name.endswith(_DERIVED)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def prefix(self, *candidates: str) -> str:
        """The first under which there are tensors, or else the last. Put the longer first."""
        used = (c for c in candidates if any(name.startswith(f"{c}.") for name in self._files))
        return next(used, candidates[-1])

    def tensor(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        """`shape` is the whole tensor's; `rows` and, in a matrix, `columns` select what is read.

        It keeps its stored dtype, unless that is wider than the model's.
        """
        stored = self._check(name, shape, _FLOATS)
        narrow = len(shape) > 1 and stored.itemsize > self._dtype.itemsize
        return self._read(name, shape, self._dtype if narrow else stored, rows, columns)

    def projection(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Projection:
        """`rows` selects outputs and `columns` inputs. Quantized, if the checkpoint has it so.

        The results of all the column slices are to be summed, so the first alone has the bias.
        """
        weight = self.tensor(f"{name}.weight", outputs, inputs, rows=rows, columns=columns)
        offsets = self.vector(f"{name}.bias", outputs, rows=rows) if bias else None
        return Projection(weight, None if columns and columns.start else offsets)

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), None, eps)

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size), eps)

    def vector(self, name: str, size: int, *, rows: range | None = None) -> Tensor:
        return self.tensor(name, size, rows=rows).float()

    def finish(self) -> None:
        """Raises ModelError if the part has a tensor that nothing has asked for."""
        if self._unread:
            first, *others = sorted(self._unread)
            more = f" and {len(others)} more" if others else ""
            raise ModelError(f"the checkpoint has {first}{more}, which config.json does not imply")

    def _open(self) -> dict[str, TensorFile]:
        files: dict[str, TensorFile] = {}
        for file_name in weight_files(self._spec.folder):
            file = TensorFile(Path(self._spec.folder) / file_name)
            if twice := files.keys() & file.entries:
                raise ModelError(f"the checkpoint has {min(twice)} in two of its files")
            files |= dict.fromkeys(file.entries, file)
        return files

    def _check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        """The stored dtype, which is one of `dtypes`."""
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}")
        entry = self._files[name].entries[name]
        if entry.shape != shape or entry.dtype is None or entry.dtype not in dtypes:
            kind = "floats" if dtypes == _FLOATS else "integers"
            raise ModelError(
                f"{name} is {entry.kind} {list(entry.shape)}, "
                f"but config.json implies {kind} of shape {list(shape)}"
            )
        return entry.dtype

    def _read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        trailing = shape[1:] if columns is None else (len(columns),)
        rows = _within(rows, shape[0], name)
        columns = _within(columns, math.prod(shape[1:]), name)
        return self._block(name, rows, columns, dtype).view(len(rows), *trailing)

    def _block(self, name: str, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        self._unread.discard(name)
        return self._files[name].read(name, rows, columns, dtype, lambda: self._tick(name))


class ShapesOnly(Checkpoint):
    """Has whatever is asked for, on the meta device: a model builds from its config files alone."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, lambda _: None)

    def _open(self) -> dict[str, TensorFile]:
        return {}

    def _check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        return self._dtype if self._dtype in dtypes else dtypes[0]

    def _block(self, name: str, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        return torch.empty(len(rows), len(columns), dtype=dtype, device="meta")


def _within(part: range | None, size: int, name: str) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ValueError(f"{part} is no slice of the {size} that {name} has")
    return part
