"""The operations that models are written against.

Activations are contiguous [rows, features], on the back end's `device` and in its `dtype`, but for
the residual stream. Operations write into tensors that the caller owns, so that a sequence of them
can be recorded once and replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from npu.backends.cpu.core_sharing import TimeSlice
from npu.config.spec import BLOCK_SIZE, DType, ModelError
from npu.quantization.gptq import Groups
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.kv_cache import CacheShape, HostKVCache, KVCache
from npu.runner.progress import Pace
from npu.sampling.cpu import CpuSampler
from npu.sampling.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Projection:
    # As in the checkpoint: floats [outputs, inputs], or with `groups`, packed in GPTQ's layout.
    weight: Tensor
    bias: Tensor | None = None  # float32
    groups: Groups | None = None

    @property
    def outputs(self) -> int:
        return self.groups.scales.shape[1] if self.groups else len(self.weight)

    @property
    def inputs(self) -> int:
        return len(self.groups.of_input) if self.groups else self.weight.shape[1]


@dataclass(frozen=True, slots=True)
class Norm:
    """LayerNorm if it has a bias, else RMSNorm. Both vectors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, slots=True)
class Linear:
    """`out = activation(projections(norm(x)))`, or `out +=` that, if `residual`.

    The projections' outputs lie side by side, except under SwiGLU, where they are gate and up.
    Either all of them are quantized or none is.
    """

    projections: tuple[Projection, ...]
    norm: Norm | None = None
    activation: Literal["none", "gelu", "swiglu"] = "none"
    residual: bool = False

    def __post_init__(self) -> None:
        if len({projection.groups is None for projection in self.projections}) > 1:
            raise ModelError("of projections that run as one, the checkpoint quantizes only some")

    @property
    def quantized(self) -> bool:
        return self.projections[0].groups is not None

    @property
    def outputs(self) -> int:
        total = sum(projection.outputs for projection in self.projections)
        return total // 2 if self.activation == "swiglu" else total

    @property
    def flops_per_row(self) -> int:
        return 2 * sum(projection.outputs * projection.inputs for projection in self.projections)


# Maps (x, out) to the result, which is `out` unless an operator allocated its own tensor.
Kernel = Callable[[Tensor, Tensor], Tensor]
# Maps (x, what is yet to be added to it) to the norm of their sum, and that sum.
AddNorm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
# Repeats a captured step. It is given that step's metadata, loaded with new values.
Replay = Callable[[AttentionMetadata], object]


class Backend(ABC):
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

    @abstractmethod
    def prepare(self, linear: Linear) -> Kernel:
        """Puts the weights in the form that this back end wants, once, at load."""

    @abstractmethod
    def normalize_heads(self, qkv: Tensor, norm: Norm) -> None:
        """RMSNorm of each row's leading heads, in place. The norm's weight is [heads, head_dim]."""

    @abstractmethod
    def store_kv(
        self, qkv: Tensor, rotary: Tensor | None, pages: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Rotates queries and keys in place, then writes keys and values to their pages.

        A row of `rotary` is head_dim / 2 cosines, then as many sines.
        """

    @abstractmethod
    def attend(
        self, qkv: Tensor, pages: Tensor, metadata: AttentionMetadata, out: Tensor
    ) -> Tensor:
        """Returns its result as a Kernel does.

        What the pages hold beyond a sequence's last key has no effect, even if it is NaN.
        """

    @abstractmethod
    def new_kv_cache(self, shape: CacheShape) -> KVCache: ...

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

    def prepare_add_norm(self, norm: Norm) -> AddNorm | None:
        """For a device that fuses a residual add with the next norm, not with its projection."""
        return None

    def second_choice(self, operator: str) -> Callable[..., object] | None:
        """Another fused form, to try before plain torch if the operator fails its self-test."""
        return None

    def check_peak(self, planned_bytes: int) -> None:  # noqa: B027 - the CPU's is not measured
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
        setattr(self, operator, MethodType(getattr(plain, operator), self))

    def bidirectional(self, lengths: Sequence[int], head_dim: int) -> AttentionMetadata:
        """Metadata for sequences, end to end, in which every token sees its whole sequence."""
        return AttentionMetadata.bidirectional(lengths, self.block_size, head_dim, self.upload)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def place(self, tensor: Tensor) -> Tensor:
        """Moves a weight to the device. This is for loading: it may wait."""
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

    def new_kv_cache(self, shape: CacheShape) -> KVCache:
        return HostKVCache(shape)

    def scratch_pages(
        self, metadata: AttentionMetadata, heads: int, head_dim: int, dtype: DType
    ) -> Tensor:
        shape = CacheShape(1, len(metadata.tables), heads, head_dim, getattr(torch, dtype))
        return HostKVCache(shape).layers[0]

    def sampler(self, slots: int, vocab: int) -> Sampler[Any]:
        return CpuSampler(self.greedy, self.pace)

    def warm_up(self, *, calibrate: Callable[[], None], largest: Callable[[], None]) -> None:
        calibrate()
