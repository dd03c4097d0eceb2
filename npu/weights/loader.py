"""A checkpoint's tensors by name, each checked against the shape that config.json implies."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

import torch
from torch import Tensor

from npu.backends.base import LazyNorm, Projection
from npu.config.config_file import unreadable
from npu.config.folder import MODELSLIM
from npu.config.identity import ModelChanged, require_descriptions
from npu.config.parts import mtp
from npu.config.spec import ModelError, ModelSpec, weight_files
from npu.quantization.int4 import InputSummary, Int4Form
from npu.quantization.int8 import Int8Form
from npu.quantization.matrices import FloatMatrix, Matrix
from npu.quantization.source import FLOATS, Cut, ReadBlock, ReadMatrix
from npu.weights.cache import WeightCache
from npu.weights.safetensors import DTYPES, TensorFile
from npu.weights.store import Lazy
from npu.weights.watch import OpenFile, Watch

log = logging.getLogger(__name__)

_REPORT_INTERVAL_S = 2.0
# Older checkpoints carry these buffers, which follow from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_pos_emb.inv_freq", ".position_ids")
# Training with TRL leaves a value head in the checkpoint, which generation does not use.
_UNUSED = ("v_head.",)
# Only a quantized projection has one of these tensors.
_QUANTIZED = ("qweight", "weight_packed", "weight_scale", "deq_scale")


class Checkpoint:
    """One part of a model: the tensors whose names begin with one of `only` and none of `without`.

    Asking for a weight only checks its header. It is read when a back end's store lacks it, and no
    code in a file is run. Raises ModelError for a missing or misshapen tensor, and for files other
    than those that `spec` is pinned to.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tick: Callable[[str], None],
        *,
        only: tuple[str, ...] = ("",),
        without: tuple[str, ...] = (),
        summarize_inputs: Callable[[], Mapping[str, InputSummary]] = dict,
    ) -> None:
        """`summarize_inputs` is called once, if a projection must be rounded to 4 bits."""
        self._spec = spec
        self._summaries = cache(summarize_inputs)
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._tick = tick
        self.watch = Watch(tick)
        self._opened: list[OpenFile] = []
        without += () if spec.text.mtp else (mtp.PREFIX,)
        self._files = {
            name: file
            for name, file in self._open().items()
            if name.startswith(only) and not name.startswith(without + _UNUSED)
        }
        self._unread = {name for name in self._files if not name.endswith(_DERIVED)}
        self._unexpected, self._tensors = set(self._unread), len(self._unread)
        self.bytes_read = 0
        self._started = self._reported = time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def is_quantized(self, projection: str) -> bool:
        return any(f"{projection}.{each}" in self for each in _QUANTIZED)

    def prefix(self, *candidates: str) -> str:
        """The first candidate that has tensors, or else the last. List longer prefixes first."""
        used = (c for c in candidates if any(name.startswith(f"{c}.") for name in self._files))
        return next(used, candidates[-1])

    def tensor(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> Lazy:
        """`shape` is the whole tensor's; `rows` and, in a matrix, `columns` select what is read.

        It keeps its stored dtype, unless that is wider than the model's.
        """
        stored = self._expect(name, shape, FLOATS)
        narrow = len(shape) > 1 and stored.itemsize > self._dtype.itemsize
        read = partial(self._read, name, shape, self._dtype if narrow else stored, rows, columns)
        return Lazy(_key(name, rows, columns), read)

    def vector(self, name: str, size: int, *, rows: range | None = None) -> Lazy:
        return self.tensor(name, size, rows=rows).map("float32", Tensor.float)

    def projection(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        columns: range | None = None,
        as_stored: bool = False,
    ) -> Projection:
        """`rows` selects outputs and `columns` inputs. Quantized, if the file or the spec say so.

        The results of all the column slices are to be summed, so the first alone has the bias.
        """
        rows, columns = _within(rows, outputs, name), _within(columns, inputs, name)
        cut = Cut(name, outputs, inputs, bias or self._has_added_bias(name), rows, columns)
        read = self._quantized(cut) or (None if as_stored else self._quantized_at_load(cut))
        read = read or self._floats(cut)
        return Projection(_key(name, rows, columns), len(rows), len(columns), read)

    def rounded(self, name: str, experts: Sequence[Projection]) -> tuple[Projection, ...]:
        """Quantizes a layer's experts if the spec says so. They are floats of one shape.

        They share one file of the weight cache, or a model would need tens of thousands.
        """
        inputs = experts[0].inputs
        if (method := self._spec.at_load) is None or inputs % method.unit:
            return tuple(experts)
        form = resolve_name(method.form)(experts[0].outputs, range(inputs))
        # Emptied as the experts are read, so that their bytes are released once they are packed.
        waiting: dict[int, Tensor] = {}

        def read(index: int) -> Matrix:
            if index not in waiting:
                waiting.update(enumerate(self._rounded_experts(name, experts, form)))
            matrix: Matrix = form.unpack(waiting.pop(index)[: form.size])
            return matrix

        return tuple(replace(each, read=partial(read, i)) for i, each in enumerate(experts))

    def convolution(self, name: str, outputs: int, *kernel: int, bias: bool = False) -> Projection:
        """A convolution whose stride is its kernel's size, as a projection of flattened patches."""
        inputs, filters = math.prod(kernel), self.tensor(f"{name}.weight", outputs, *kernel)
        offsets = Cut(name, outputs, inputs, bias, range(outputs), range(inputs)).bias(self)
        return Projection(
            name, outputs, inputs, lambda: FloatMatrix(filters.read().flatten(1), offsets())
        )

    def rms_norm(self, name: str, size: int, eps: float) -> LazyNorm:
        """A quantizer's smoothing may have given it a bias."""
        bias = self.vector(f"{name}.bias", size) if self._has_added_bias(name) else None
        return LazyNorm(self.vector(f"{name}.weight", size), bias, eps, is_rms=True)

    def layer_norm(self, name: str, size: int, eps: float) -> LazyNorm:
        return LazyNorm(self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size), eps)

    def finish(self) -> None:
        """Raises ModelError if the part has a tensor that nothing has asked for."""
        if self._unexpected:
            first, *others = sorted(self._unexpected)
            more = f" and {len(others)} more" if others else ""
            raise ModelError(f"the checkpoint has {first}{more}, which config.json does not imply")
        self.watch.check()
        self._summaries.cache_clear()
        # A model may keep a Projection, but only its tensors may keep a file mapped and watched.
        self._files = {}
        if self._spec.device != "cpu":
            self.watch.cache = None  # the card has its own copy
        if self.bytes_read:  # a keeper may have had them all
            self._report()

    # What the readers of quantized formats use: see npu.quantization.source.

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """A scalar counts as one value."""
        return (self._files[name].entries[name].shape or (1,)) if name in self._files else None

    def expect(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> ReadBlock:
        stored = self._expect(name, shape, dtypes)

        def read(
            rows: range | None = None,
            columns: range | None = None,
            dtype: torch.dtype | None = None,
        ) -> Tensor:
            return self._read(name, shape, dtype or stored, rows, columns)

        return read

    def ignore(self, *names: str) -> None:
        self._unexpected.difference_update(names)

    def _has_added_bias(self, name: str) -> bool:
        method = self._spec.quantization
        return method is not None and method.adds_biases and f"{name}.bias" in self

    def _floats(self, cut: Cut) -> ReadMatrix:
        shape, bias = (cut.outputs, cut.inputs), cut.bias(self)
        weight = self.tensor(f"{cut.name}.weight", *shape, rows=cut.rows, columns=cut.columns)
        return lambda: FloatMatrix(weight.read(), bias())

    def _quantized(self, cut: Cut) -> ReadMatrix | None:
        if (method := self._spec.quantization) is not None:
            read: ReadMatrix | None = resolve_name(method.reader)(method, self, cut)
            return read
        if self.is_quantized(cut.name):
            raise ModelError(
                f"{cut.name} is quantized, but config.json has no quantization_config, "
                f"and the folder has no {MODELSLIM}"
            )
        return None

    def _quantized_at_load(self, cut: Cut) -> ReadMatrix | None:
        """A vision tower would gain no time: it runs 1,000 rows at once."""
        method = self._spec.at_load and self._spec.at_load.of(cut.name)
        is_language = not cut.name.startswith(self._spec.vision_tensors)
        if method is None or not is_language or len(cut.columns) % method.unit:
            return None
        name, bias = f"{cut.name}.weight", cut.bias(self)
        self._expect(name, (cut.outputs, cut.inputs), FLOATS)
        form = resolve_name(method.form)(len(cut.rows), cut.columns)

        def read() -> Matrix:
            data = self._rounded_bytes(name, cut.inputs, cut.rows, form)
            self.bytes_read += data.nbytes
            rounded: Matrix = form.unpack(data)
            return replace(rounded, bias=bias())

        return read

    def _rounded_bytes(
        self, name: str, inputs: int, rows: range, form: Int8Form | Int4Form
    ) -> Tensor:
        def read(part: slice) -> Tensor:
            return self._files[name].read(name, rows[part], range(inputs), torch.float32, advance)

        def summarize() -> InputSummary | None:
            whole = map(range, self._files[name].entries[name].shape)
            return self._summaries().get(_key(name.removesuffix(".weight"), *whole))

        def make() -> Tensor:
            made = form.make(read, inputs, summarize, advance)
            self._files[name].file.check(advance, was_read=True)  # before it enters the cache
            return made

        advance = partial(self._advance, name)
        key = f"{name}.{rows.start}.{form}"
        data = self._cache.get(key, form.size, make, advance)
        self._unread.discard(name)
        return data

    def _rounded_experts(
        self, name: str, experts: Sequence[Projection], form: Int8Form | Int4Form
    ) -> Tensor:
        """A row of bytes for each expert, which is padded so that the next one's words align."""

        def make() -> Tensor:
            made = torch.zeros(shape, dtype=torch.uint8)
            for row, expert in zip(made, experts, strict=True):
                floats = cast(FloatMatrix, expert.read()).weight.float()
                row[: form.size] = form.make(floats.__getitem__, expert.inputs)
            for file in self._opened:
                file.check(advance, was_read=True)  # before it enters the cache
            return made.flatten()

        advance, shape = partial(self._advance, name), (len(experts), form.size + -form.size % 4)
        key = f"{name}.{self._spec.dtype}.{form}"  # wider floats are read in the model's dtype
        return self._cache.get(key, math.prod(shape), make, advance).view(shape)

    @cached_property
    def _cache(self) -> WeightCache:
        return WeightCache(self._spec.folder, [file.stamp for file in self._opened], self.watch)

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

    def _expect(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        self._unexpected.discard(name)
        return self._check(name, shape, dtypes)

    def _check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        """The stored dtype, which is one of `dtypes`."""
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}")
        entry = self._files[name].entries[name]
        stored = DTYPES.get(entry.kind)
        if self.shape_of(name) != shape or stored is None or stored not in dtypes:
            kind = "floats" if dtypes == FLOATS else " or ".join(map(_dtype_name, dtypes))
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


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _key(name: str, *block: range | None) -> str:
    parts = (":" if part is None else f"{part.start}:{part.stop}" for part in block)
    return f"{name}[{','.join(parts)}]"


def _within(part: range | None, size: int, name: str) -> range:
    if part is None:
        return range(size)
    if part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ValueError(f"{part} is no slice of the {size} that {name} has")
    return part
