"""The operations that models are written against.

Activations are contiguous [rows, features], on the back end's `device` and in its `dtype`, but for
the residual stream. Operations write into tensors that the caller owns, so that a sequence of them
can be recorded once and replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from npu.backends.cpu.core_sharing import TimeSlice
from npu.backends.delta_net.weights import DeltaWeights
from npu.backends.experts.operators import ExpertOperators
from npu.config.spec import BLOCK_SIZE, DType
from npu.quantization.matrices import FloatMatrix, Matrix
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import Allocate, CacheShape, HostKVCache, KVCache, new_zeros
from npu.runner.progress import Pace
from npu.runner.state_cache import StateMetadata
from npu.sampling.cpu import CpuSampler
from npu.sampling.sampler import Sampler
from npu.weights.store import Lazy, LocalStore, Tensors, WeightStore

Activation = Literal["none", "gelu", "swiglu"]


@dataclass(frozen=True, slots=True)
class Projection:
    """A matrix that is not read yet. Within a model, equal keys mean equal matrices."""

    # None for a matrix that is no part of a model, and so stays out of the store.
    key: str | None
    outputs: int
    inputs: int
    read: Callable[[], Matrix]

    @classmethod
    def of(cls, matrix: Matrix, key: str | None = None) -> "Projection":
        return cls(key, matrix.outputs, matrix.inputs, lambda: matrix)


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm. With a bias it is LayerNorm, unless `is_rms` says that it is RMSNorm plus that."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    is_rms: bool = False

    @property
    def centres(self) -> bool:
        """Whether the mean is subtracted, as in LayerNorm."""
        return self.bias is not None and not self.is_rms


@dataclass(frozen=True, slots=True)
class LazyNorm:
    """A Norm that is not read yet. Both vectors are float32."""

    weight: Lazy
    bias: Lazy | None
    eps: float
    is_rms: bool = False


@dataclass(frozen=True, slots=True)
class Linear:
    """`out = activation(projections(norm(x)))`, or `out +=` that, if `residual`.

    The projections' outputs lie side by side, except under SwiGLU, where they are gate and up.
    Each may be in a format of its own.
    """

    projections: tuple[Projection, ...]
    norm: LazyNorm | Norm | None = None
    activation: Activation = "none"
    residual: bool = False

    @property
    def outputs(self) -> int:
        total = sum(projection.outputs for projection in self.projections)
        return total // 2 if self.activation == "swiglu" else total

    @property
    def flops_per_row(self) -> int:
        return 2 * sum(projection.outputs * projection.inputs for projection in self.projections)


@dataclass(frozen=True, slots=True)
class Fusion:
    """A Linear without its matrices. The norm is on the device, in the back end's dtype."""

    inputs: int
    widths: tuple[int, ...]  # each projection's outputs
    norm: Norm | None
    activation: Activation
    residual: bool

    @property
    def outputs(self) -> int:
        return sum(self.widths) // 2 if self.activation == "swiglu" else sum(self.widths)


# Maps (x, out) to the result, which is `out` unless an operator allocated its own tensor.
Kernel = Callable[[Tensor, Tensor], Tensor]
# Given (rows, out), writes those rows of an embedding table into `out`.
LookUp = Callable[[Tensor, Tensor], object]
# Maps (x, what is yet to be added to it) to the norm of their sum, and that sum.
AddNorm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
# Repeats a captured step. It is given that step's metadata, loaded with new values.
Replay = Callable[[AttentionMetadata], object]


def methods_of(operator: str) -> tuple[str, ...]:
    """The methods that the self-test checks, and replaces, under an operator's name."""
    return ("pack", "bind") if operator == "prepare" else (operator,)


class Backend(ExpertOperators, ABC):
    """The operations of one device.

    In attention, a row of `qkv` is its query heads, then its key heads, then its value heads, and
    `pages` is one layer of a KVCache.
    """

    description: str
    device = torch.device("cpu")
    dtype = torch.float32
    pace: Pace
    # Tokens in one block of the KV cache.
    block_size = BLOCK_SIZE
    # The operators that have failed their self-test.
    replaced: tuple[str, ...] = ()
    # Which of the self-test's sets of operators it has.
    operator_set: ClassVar[Literal["host", "device"]]
    # Whether an operation is only launched, and done later.
    is_asynchronous: ClassVar[bool]
    # Whether attention can take just some of a step's rows.
    attends_row_by_row: ClassVar[bool]
    # Whether `capture` is quick enough to do in the middle of a step.
    captures_on_demand: ClassVar[bool]

    @property
    def residual_dtype(self) -> torch.dtype:
        """The dtype of the residual stream, which the projections read through their norms.

        Models that were trained in bfloat16, such as Qwen2, have sums there beyond float16's range.
        """
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    @property
    def has_graphs(self) -> bool:
        """Whether what `capture` returns is any cheaper than the work itself."""
        return False

    @cached_property
    def store(self) -> WeightStore:
        """Holds every weight. Set another before the model is built, to share its weights."""
        return LocalStore()

    @property
    def packing(self) -> str:
        """Names the layout that `pack` gives, so that `bind` never gets another's tensors."""
        plain = (each for each in self.replaced if each in ("prepare", "weight_only", "w8a8"))
        return ",".join([type(self).__name__, *plain])

    def prepare(self, linear: Linear) -> Kernel:
        """Makes a Linear's kernel. Its weights are read and packed only if the store lacks them."""
        return self.bind(*self._packed(linear))

    def prepare_look_up(self, table: Lazy) -> LookUp:
        held = self.hold(table)

        def look_up(rows: Tensor, out: Tensor) -> Tensor:
            if out.dtype == held.dtype:
                return torch.index_select(held, 0, rows, out=out)
            return out.copy_(held.index_select(0, rows))

        return look_up

    def tie(self, table: Lazy, outputs: int, inputs: int) -> tuple[LookUp, Projection]:
        """An embedding table that is also the output head, in one copy where the device can."""
        head = Projection.of(FloatMatrix(self.hold(table)), f"{table.key} as the head")
        return self.prepare_look_up(table), head

    def _packed(self, linear: Linear) -> tuple[Tensors, Fusion]:
        parts, norm = linear.projections, self.hold_norm(linear.norm) if linear.norm else None
        widths = tuple(part.outputs for part in parts)
        fusion = Fusion(parts[0].inputs, widths, norm, linear.activation, linear.residual)

        def make() -> Tensors:
            return self.pack([part.read() for part in parts], fusion)

        if not (keys := [part.key for part in parts if part.key]):
            return make(), fusion
        return self.store.get(f"{self.packing}/{' + '.join(keys)}", make), fusion

    @abstractmethod
    def pack(self, matrices: Sequence[Matrix], fusion: Fusion) -> Tensors:
        """Lays out matrices from the host as this back end wants: contiguous, on its device."""

    @abstractmethod
    def bind(self, tensors: Tensors, fusion: Fusion) -> Kernel:
        """The kernel for what `pack` gave, perhaps in another process. It copies no weight."""

    def hold(self, tensor: Lazy, dtype: torch.dtype | None = None) -> Tensor:
        """A weight on the device, from the store. It keeps its dtype unless another is given."""

        def make() -> Tensors:
            read = tensor.read()
            return {"tensor": self.place(read.to(dtype or read.dtype).contiguous())}

        return self.store.get(f"{tensor.key} as {dtype}" if dtype else tensor.key, make)["tensor"]

    def hold_norm(self, norm: LazyNorm | Norm) -> Norm:
        """The norm on the device, in its dtype. Only a model's own, lazy norms are in the store."""

        def held(vector: Lazy | Tensor) -> Tensor:
            if isinstance(vector, Lazy):
                return self.hold(vector, self.dtype)
            return self.place(vector.to(self.dtype))

        bias = None if norm.bias is None else held(norm.bias)
        return Norm(held(norm.weight), bias, norm.eps, norm.is_rms)

    @abstractmethod
    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        """RMSNorm of each row's leading heads, in place. The norm's weight is [heads, head_dim]."""

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Rotates queries and keys in place, then writes keys and values to their pages.

        A row of `rotary` is cosines, then as many sines. It rotates that many leading values of a
        head, which may be fewer than all.
        """

    @abstractmethod
    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """Returns its result as a Kernel does.

        What the pages hold beyond a sequence's last key has no effect, even if it is NaN.
        """

    def gate_attention(self, attended: Tensor, gates: Tensor) -> None:
        """Multiplies by the sigmoid of the gates, in place."""
        attended.mul_(gates.sigmoid())

    @abstractmethod
    def delta_net(
        self, x: Tensor, weights: DeltaWeights, states: Tensor, metadata: StateMetadata, out: Tensor
    ) -> Tensor:
        """The gated delta net, from its convolution to its gated norm. Returns as a Kernel does.

        A row of `x` has the parts of `RecurrentState.widths`. `states` is a layer of a StateCache.
        """

    @abstractmethod
    def new_kv_cache(self, shape: CacheShape, allocate: Allocate = new_zeros) -> KVCache: ...

    @abstractmethod
    def scratch_pages(
        self, metadata: AttentionMetadata, heads: int, head_dim: int, dtype: DType
    ) -> Tensor:
        """Pages for `bidirectional` sequences, whose KV is not needed after its layer."""

    @abstractmethod
    def sampler(self, slots: int, vocab: int) -> Sampler[Any]: ...

    @abstractmethod
    def warm_up(self, *, calibrate: Callable[[], None], largest: Callable[[], None]) -> None:
        """Runs what this device needs before it serves.

        That is a measure of its speed, by which it cuts its work, or else the largest inputs, for
        which it compiles kernels and allocates memory.
        """

    def prepare_add_norm(self, norm: LazyNorm | Norm) -> AddNorm | None:
        """For a device that fuses a residual add with the next norm, not with its projection."""
        return None

    def second_choice(self, operator: str) -> Callable[..., object] | None:
        """Another fused form, to try before plain torch if the operator fails its self-test."""
        return None

    def check_peak(self, planned_bytes: int) -> None:
        """Compares the most memory that was in use since the warm-up began with the plan's."""

    def time_slice(self, kind: TimeSlice) -> AbstractContextManager[None]:
        """Surrounds a step, where workers do best one at a time. A tick may then wait."""
        return nullcontext()

    def capture(self, work: Callable[[], object]) -> Replay:
        """A cheaper way to call `work` again and again. Capturing may or may not run it.

        `work` must consist of this back end's operations alone, on the same tensors each time.
        """
        return lambda metadata: work()

    def fall_back(self, operator: str, plain: type["Backend"]) -> None:
        """Replaces the operator with `plain`'s from now on."""
        self.replaced += (operator,)
        for name in methods_of(operator):
            setattr(self, name, MethodType(getattr(plain, name), self))

    def bidirectional(self, lengths: Sequence[int], head_dim: int) -> AttentionMetadata:
        """Metadata for sequences, end to end, in which every token sees its whole sequence."""
        return AttentionMetadata.bidirectional(lengths, self.block_size, head_dim, self.upload)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def place(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device at load, and may wait. A model's weights take `hold`."""
        return tensor

    def upload(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """Moves a step's input to the device, or into a contiguous `out`. It never waits."""
        return tensor if out is None else out.copy_(tensor)

    def download(self, tensor: Tensor) -> Tensor:
        """Moves a result to the host. It waits for all that was launched."""
        return self.start_download(tensor)()

    def start_download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy. Call the result once: it waits for the copy, not for later launches."""
        return lambda: tensor


class HostBackend(Backend):
    """What the CPU's back ends share."""

    operator_set = "host"
    is_asynchronous = False
    attends_row_by_row = captures_on_demand = True

    def __init__(self, tick: Callable[[str], None]) -> None:
        self.pace = Pace(tick)

    @abstractmethod
    def greedy(self, logits: Tensor) -> list[tuple[int, float]]:
        """Each row's first likeliest token and its logprob: NaN if any logit is not finite."""

    def new_kv_cache(self, shape: CacheShape, allocate: Allocate = new_zeros) -> KVCache:
        return HostKVCache(shape, allocate)

    def scratch_pages(
        self, metadata: AttentionMetadata, heads: int, head_dim: int, dtype: DType
    ) -> Tensor:
        shape = CacheShape(1, len(metadata.tables), heads, head_dim, getattr(torch, dtype))
        return HostKVCache(shape).layers[0]

    def sampler(self, slots: int, vocab: int) -> Sampler[Any]:
        return CpuSampler(self.greedy, self.pace)

    def warm_up(self, *, calibrate: Callable[[], None], largest: Callable[[], None]) -> None:
        calibrate()
