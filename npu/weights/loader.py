"""A checkpoint's tensors by name, each checked against the shape that config.json implies."""

import logging
import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from npu.backends.base import Norm, Projection
from npu.config.config_file import unreadable
from npu.config.identity import ModelChanged, require_descriptions
from npu.config.spec import ModelError, ModelSpec, weight_files
from npu.quantization.config import PACKED, Gptq
from npu.quantization.gptq import Groups, unpack_zeros
from npu.quantization.int8 import Int8Form
from npu.weights.cache import WeightCache
from npu.weights.safetensors import DTYPES, TensorFile
from npu.weights.watch import OpenFile, Watch

log = logging.getLogger(__name__)

_REPORT_INTERVAL_S = 2.0
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Older checkpoints carry these buffers, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_pos_emb.inv_freq", ".position_ids")
# Training with TRL leaves a value head in the checkpoint, which generation does not use.
_UNUSED = ("v_head.",)


class Checkpoint:
    """One part of a model: the tensors whose names begin with one of `only` and none of `without`.

    Only what is asked for is ever read, and no code in a file is run. Raises ModelError for a
    missing or misshapen tensor, and for files other than those that `spec` is pinned to.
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
        self.watch = Watch(tick)
        self._opened: list[OpenFile] = []
        self._files = {
            name: file
            for name, file in self._open().items()
            if name.startswith(only) and not name.startswith(without + _UNUSED)
        }
        self._unread = {name for name in self._files if not name.endswith(_DERIVED)}
        self._tensors = len(self._unread)
        self.bytes_read = 0
        self._started = self._reported = time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def prefix(self, *candidates: str) -> str:
        """The first candidate that has tensors, or else the last. List longer prefixes first."""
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
        """`rows` selects outputs and `columns` inputs. Quantized, if the file or the spec say so.

        The results of all the column slices are to be summed, so the first alone has the bias.
        """
        rows, columns = _within(rows, outputs, name), _within(columns, inputs, name)
        groups = None
        if self._is_gptq(name):
            weight, groups = self._read_gptq(name, outputs, inputs, rows, columns)
        elif self._quantizes_at_load(name, columns):
            weight, groups = self._quantize(f"{name}.weight", outputs, inputs, rows, columns)
        else:
            weight = self.tensor(f"{name}.weight", outputs, inputs, rows=rows, columns=columns)
        offsets = self.vector(f"{name}.bias", outputs, rows=rows) if bias else None
        # AutoGPTQ writes a bias of zeros for a layer that has none.
        spare = self._is_gptq(name) and not bias and f"{name}.bias" in self
        if spare and self.vector(f"{name}.bias", outputs).any():
            raise ModelError(f"the checkpoint has {name}.bias, which config.json does not imply")
        return Projection(weight, None if columns.start else offsets, groups)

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
        self.watch.check()
        if self._spec.device != "cpu":
            self.watch.cache = None  # the card has its own copy
        self._report()

    def _is_gptq(self, name: str) -> bool:
        return f"{name}.qweight" in self

    def _read_gptq(
        self, name: str, outputs: int, inputs: int, rows: range, columns: range
    ) -> tuple[Tensor, Groups]:
        if (gptq := self._spec.quantization) is None:
            raise ModelError(f"{name} is quantized, but config.json has no quantization_config")
        if columns.start % PACKED or columns.stop % PACKED:
            raise ModelError(
                f"{name} is packed {PACKED} inputs to a word, "
                f"so inputs {columns.start} to {columns.stop} cannot be taken from it"
            )
        words = self._integers(
            f"{name}.qweight", (inputs // PACKED, outputs), _words(columns), rows
        )
        count = gptq.groups(inputs)
        of_input, used = self._groups_of(f"{name}.g_idx", gptq, inputs, columns)
        scales = self._floats(f"{name}.scales", (count, outputs), used, rows)
        shape = (count, -(-outputs // PACKED))
        packed = self._integers(f"{name}.qzeros", shape, used, _words(rows))
        zeros = unpack_zeros(packed, gptq.zero_offset)[:, rows.start % PACKED :][:, : len(rows)]
        return words, Groups((of_input - used.start).to(words.device), zeros.contiguous(), scales)

    def _quantizes_at_load(self, name: str, columns: range) -> bool:
        """Whether to quantize at load.

        A vision tower would gain no time: it runs 1,000 rows at once.
        """
        is_language = not name.startswith(self._spec.vision_tensors)
        return self._spec.int8_at_load and is_language and len(columns) % PACKED == 0

    def _quantize(
        self, name: str, outputs: int, inputs: int, rows: range, columns: range
    ) -> tuple[Tensor, Groups]:
        self._check(name, (outputs, inputs), _FLOATS)
        form = Int8Form(len(rows), columns, strips=self._spec.device == "cpu")
        data = self._int8_bytes(name, inputs, rows, form)
        self.bytes_read += data.nbytes
        return form.unpack(data)

    def _int8_bytes(self, name: str, inputs: int, rows: range, form: Int8Form) -> Tensor:
        def read(part: slice) -> Tensor:
            return self._files[name].read(name, rows[part], range(inputs), torch.float32, advance)

        def make() -> Tensor:
            made = form.make(read, inputs)
            self._files[name].file.check(advance, was_read=True)  # before it enters the cache
            return made

        advance = partial(self._advance, name)
        key = f"{name}.{rows.start}.{form}"
        data = self._cache.get(key, form.size, make, advance)
        self._unread.discard(name)
        return data

    @cached_property
    def _cache(self) -> WeightCache:
        return WeightCache(self._spec.folder, [file.stamp for file in self._opened], self.watch)

    def _groups_of(
        self, name: str, gptq: Gptq, inputs: int, columns: range
    ) -> tuple[Tensor, range]:
        """The group of each of `columns`, and the groups that those span."""
        if name in self or gptq.desc_act:
            of_input = self._integers(name, (inputs,), columns)
        else:
            of_input = torch.arange(columns.start, columns.stop, dtype=torch.int32, device="cpu")
            of_input //= gptq.group_size or inputs
        count = gptq.groups(inputs)
        if of_input.is_meta:
            return of_input, range(count)
        first, last = (int(bound) for bound in of_input.aminmax())
        if first < 0 or last >= count:
            raise ModelError(f"{name} names a group outside the {count} that config.json implies")
        return of_input, range(first, last + 1)

    def _integers(self, name: str, shape: tuple[int, ...], *block: range) -> Tensor:
        return self._read(name, shape, self._check(name, shape, (torch.int32,)), *block)

    def _floats(self, name: str, shape: tuple[int, ...], *block: range) -> Tensor:
        self._check(name, shape, _FLOATS)
        return self._read(name, shape, torch.float32, *block)

    def _open(self) -> dict[str, TensorFile]:
        files: dict[str, TensorFile] = {}
        require_descriptions(self._spec)
        for file_name in self._spec.weights or weight_files(self._spec.folder):
            file = TensorFile(self._open_file(file_name), self.watch)
            if twice := files.keys() & file.entries:
                raise ModelError(f"the checkpoint has {min(twice)} in two of its files")
            files |= dict.fromkeys(file.entries, file)
        return files

    def _open_file(self, name: str) -> OpenFile:
        path, pinned = Path(self._spec.folder) / name, self._spec.weights.get(name)
        try:
            self._opened.append(OpenFile(path, pinned, partial(self._tick, f"checking {name}")))
        except OSError as error:
            if pinned and isinstance(error, FileNotFoundError):
                raise ModelChanged(path, "was removed") from None
            raise unreadable(path, error) from None
        return self._opened[-1]

    def _check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        """The stored dtype, which is one of `dtypes`."""
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}")
        entry = self._files[name].entries[name]
        stored = DTYPES.get(entry.kind)
        if entry.shape != shape or stored is None or stored not in dtypes:
            kind = "floats" if dtypes == _FLOATS else "integers"
            raise ModelError(
                f"{name} is {entry.kind} {list(entry.shape)}, "
                f"but config.json implies {kind} of shape {list(shape)}"
            )
        return stored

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
        block = self._block(name, rows, _within(columns, math.prod(shape[1:]), name), dtype)
        self.bytes_read += block.nbytes
        return block.view(len(rows), *trailing)

    def _block(self, name: str, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        block = self._files[name].read(name, rows, columns, dtype, partial(self._advance, name))
        self._unread.discard(name)
        return block

    def _advance(self, name: str) -> None:
        self._tick(name)
        if time.monotonic() - self._reported >= _REPORT_INTERVAL_S:
            self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        done, seconds = self._tensors - len(self._unread), self._reported - self._started
        megabytes = self.bytes_read / 2**20
        log.info(
            "loaded %d of %d tensors, %.0f MB in %.1f s", done, self._tensors, megabytes, seconds
        )


def _words(values: range) -> range:
    """The packed words that hold `values`."""
    return range(values.start // PACKED, -(-values.stop // PACKED))


def _within(part: range | None, size: int, name: str) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ValueError(f"{part} is no slice of the {size} that {name} has")
    return part
