"""The fused operators of torch_npu that a language model uses, as shapes and costs."""

from collections.abc import Callable
from functools import lru_cache, wraps
from itertools import pairwise
from typing import Any

from torch import Tensor

from bench.real_size.card import seconds_for
from bench.real_size.tensors import Rank, new_tensor

OPERATORS: dict[str, Callable[..., Any]] = {}
# The card's count of launches, collectives apart, at the last two calls of attention.
launches_at_attention = [0, 0]


def _operator(describe: Callable[..., tuple[int, Any]]) -> None:
    """`describe` gives the bytes that the operator moves, and its result."""

    @wraps(describe)
    def launch(*args: Any) -> Any:
        with Rank.clock as now:
            moved, result = describe(*args)
            Rank.launch(now, seconds_for(moved))
            return result

    OPERATORS[describe.__name__] = launch


def _like(tensor: Tensor) -> Tensor:
    return new_tensor(tensor.shape, tensor.dtype)


@_operator
def npu_rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[int, Any]:
    return 2 * x.nbytes, (_like(x), None)


@_operator
def npu_add_rms_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[int, Any]:
    return 4 * x.nbytes, (_like(x), None, _like(x))


@_operator
def npu_swiglu(x: Tensor) -> tuple[int, Any]:
    return x.nbytes * 3 // 2, new_tensor((len(x), x.shape[1] // 2), x.dtype)


@_operator
def npu_apply_rotary_pos_emb(queries: Tensor, keys: Tensor, *turns: Tensor) -> tuple[int, Any]:
    return 2 * (queries.nbytes + keys.nbytes), None


@_operator
def npu_scatter_nd_update_(cache: Tensor, slots: Tensor, new: Tensor) -> tuple[int, Any]:
    return 2 * new.nbytes, None


@_operator
def npu_top_k_top_p(logits: Tensor, top_p: Tensor, top_k: None) -> tuple[int, Any]:
    return 2 * logits.nbytes, _like(logits)


def npu_fused_infer_attention_score(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    actual_seq_lengths_kv: list[int],
    actual_seq_lengths: list[int] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    with Rank.clock as now:
        ends = tuple(actual_seq_lengths or range(1, len(queries) + 1))
        sizes = keys.shape[-1] * keys.element_size(), queries.numel() // ends[-1]

        def cost(lengths: list[int]) -> float:
            return _attention_s(ends, tuple(lengths), *sizes)

        if Rank.captured is not None:
            Rank.captured.append(cost)
        else:
            Rank.launch(now, cost(actual_seq_lengths_kv))
            launches = Rank.card.launches - Rank.card.collectives
            launches_at_attention[:] = launches_at_attention[1], launches
        return _like(queries), None


OPERATORS["npu_fused_infer_attention_score"] = npu_fused_infer_attention_score


@lru_cache(maxsize=1)
def _attention_s(
    ends: tuple[int, ...], lengths: tuple[int, ...], key_bytes: int, query_width: int
) -> float:
    """Each sequence reads all its keys and values, also those of a prefix that others share."""
    rows = (end - start for start, end in pairwise((0, *ends)))
    scores = sum(n * (length - (n - 1) / 2) for n, length in zip(rows, lengths, strict=True))
    return seconds_for(2 * key_bytes * sum(lengths), 4 * query_width * scores)
