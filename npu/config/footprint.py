"""The bytes that a runner holds, from the model's config files alone. Free of torch.

`widened` is for the reference back end, which keeps a float32 copy of each float matrix, and maps
the quantized ones. Every other back end packs a copy of each matrix.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from npu.batch import KEPT_HIDDEN_STATES, SPECULATIVE_ROWS
from npu.config.cache_spec import RESERVED_PAGES
from npu.config.parts.manifest import Declared, Matrix, PerExpert, RmsNorm, Values, declared
from npu.config.parts.mtp import LAYER_PREFIX, PREFIX, mtp_tensors
from npu.config.spec import DTYPE_BYTES, ModelSpec
from npu.distributed.shard import Shard
from npu.runner.progress import SLICE_ROWS

_FLOAT = 4  # activations, biases, norms and scales are float32
# Tensors of one logit for each token of the vocabulary, while a token is drawn. A card has them
# for all of a step's sequences at once.
_SAMPLING_ROWS = 8


class Weights(NamedTuple):
    total: int
    # The bytes that are a view of the checkpoint's files, and so shared with other processes.
    mapped: int


def language_weights(spec: ModelSpec, shard: Shard, widened: bool = False) -> Weights:
    return _sum(_language_parts(spec, shard, shard.size > 1, widened))


def mapped_by_ranks(spec: ModelSpec, size: int, widened: bool = False) -> int:
    """The bytes that `size` ranks map together. Two ranks may map the same KV head."""
    return _sum(_language_parts(spec, Shard.of(spec), size > 1, widened)).mapped


def vision_weights(spec: ModelSpec, widened: bool = False) -> Weights:
    assert spec.vision is not None
    return _floats(spec, spec.vision.parameters(spec.text.hidden), widened)


def kv_block_bytes(spec: ModelSpec, shard: Shard) -> int:
    return spec.kv_head_bytes(in_cache=True) * len(shard.kv_heads) * spec.block_size


def state_cache_bytes(page_bytes: int, shard: Shard, pages: int) -> int:
    """A rank's share of so many pages of recurrent state, and of those that a runner adds."""
    return (pages + RESERVED_PAGES) * page_bytes // shard.size


def language_activations(spec: ModelSpec, shard: Shard, tokens: int, sequences: int) -> int:
    """The peak bytes of a step of up to `tokens` tokens, from up to `sequences` sequences."""
    text = spec.text
    parts = dict.fromkeys(text.parts)
    buffers = {each for part in parts for each in part.buffers(text, shard).items()}
    tensors = [each for part in parts for each in declared(part.tensors(text, shard))]
    # A kernel makes a copy of its input.
    widest = max(each.own_inputs for each in tensors if isinstance(each, Matrix))
    layer = text.hidden + sum(width for _, width in buffers) + widest + text.head_dim
    if text.deepstack_layers:  # all the parts of image rows
        layer += (1 + text.deepstack_layers) * text.hidden
    logits = len(shard.vocab)
    if shard.size > 1:
        # A partial sum and a padded share on each rank; on rank 0, all shares and their join.
        layer += text.hidden
        logits += len(shard.vocab) + (0 if shard.rank else 2 * text.vocab)
    rows = min(max(sequences, SLICE_ROWS), tokens)  # a prompt is scored so many rows at a time
    sampling = _SAMPLING_ROWS
    if spec.device != "cpu" and not shard.rank:
        # Each slot also has its penalty counts.
        sampling = _SAMPLING_ROWS * min(sequences, tokens) + sequences + 1
    kept = 0
    if text.mtp is not None:  # the head's inputs, the slots' hidden states, and its own sampler
        layer += 4 * text.hidden
        kept = sequences * KEPT_HIDDEN_STATES * text.hidden
        sampling += (_SAMPLING_ROWS if spec.device != "cpu" else 1) * SPECULATIVE_ROWS // 2
    return _FLOAT * (tokens * layer + rows * logits + sampling * text.vocab + kept)


def vision_activations(spec: ModelSpec) -> int:
    """The peak bytes for the largest image that the processor's options allow."""
    vision = spec.vision
    assert vision is not None
    hidden, stored = vision.hidden, DTYPE_BYTES[spec.dtype]
    floats = _layer_floats(hidden, 3 * hidden, hidden, vision.intermediate) + hidden // vision.heads
    patch = _FLOAT * floats + 2 * hidden * stored
    pixels = (vision.patch_size * vision.merge) ** 2 * 3 * _FLOAT
    row = pixels + 2 * spec.embedding_bytes_per_token
    return vision.max_patches * patch + vision.max_rows * row


def _layer_floats(hidden: int, qkv: int, attended: int, inner: int) -> int:
    """For each row: the layer's own buffers, and a kernel's copy of its widest input."""
    return hidden + qkv + attended + inner + max(hidden, attended, inner)


def _language_parts(spec: ModelSpec, shard: Shard, cut: bool, widened: bool) -> Iterator[Weights]:
    text, hidden = spec.text, spec.text.hidden
    blocks = {f"layers.{i}.": block for i, block in enumerate(text.blocks)}
    if text.mtp is not None:
        blocks[LAYER_PREFIX] = text.mtp
        yield from (_tensor(spec, PREFIX, e, cut, widened) for e in declared(mtp_tensors(text)))
    for part in {part for block in blocks.values() for part in (block.mixer, block.mlp)}:
        layers = [prefix for prefix, block in blocks.items() if part in (block.mixer, block.mlp)]
        for tensor in declared(part.tensors(text, shard)):
            for count, layer in _alike(spec, layers, tensor):
                total, mapped = _tensor(spec, layer, tensor, cut, widened)
                yield Weights(count * total, count * mapped)

    table = len(shard.vocab) * hidden
    is_mapped = spec.device == "cpu" and DTYPE_BYTES[spec.stored_dtype] <= DTYPE_BYTES[spec.dtype]
    rows = Weights(held := _floats(spec, table).total, held if is_mapped else 0)
    yield Weights(_FLOAT * hidden, 0)
    if size := spec.quantized_size("lm_head", len(shard.vocab), hidden, cut=cut):
        yield from (rows, Weights(size.total, size.mapped if widened else 0))
    elif text.tied_embeddings and _holds_tied_table_once(spec, widened):
        yield _floats(spec, table)
    else:
        yield from (rows, _floats(spec, table, widened))


def _alike(spec: ModelSpec, layers: list[str], tensor: Declared) -> list[tuple[int, str]]:
    """Groups layers' prefixes by whether `tensor` is quantized, and gives each count and one."""
    method, groups = spec.quantization, defaultdict[bool, list[str]](list)
    if method is None or isinstance(tensor, Values | RmsNorm):
        return [(len(layers), layers[0])]
    name = tensor.of(tensor.own.start).name if isinstance(tensor, PerExpert) else tensor.name
    for prefix in layers:
        groups[method.applies_to(prefix + name)].append(prefix)
    return [(len(group), group[0]) for group in groups.values()]


def _tensor(spec: ModelSpec, layer: str, tensor: Declared, cut: bool, widened: bool) -> Weights:
    match tensor:
        case Matrix():
            total, mapped = _projection(spec, layer, tensor, cut, widened)
            return Weights(total + _FLOAT * tensor.bias * tensor.own_outputs, mapped)
        case PerExpert():  # a quantizer treats a layer's experts alike, and packing copies them
            one = _tensor(spec, layer, tensor.of(tensor.own.start), cut, widened)
            return Weights(len(tensor.own) * one.total, 0)
        case Values(shape=shape, rows=rows):
            return Weights(_FLOAT * len(rows or range(shape[0])) * math.prod(shape[1:]), 0)
        case RmsNorm():
            return Weights(_FLOAT * tensor.size, 0)


def _projection(spec: ModelSpec, layer: str, matrix: Matrix, cut: bool, widened: bool) -> Weights:
    outputs, inputs = matrix.own_outputs, matrix.own_inputs
    all_inputs = None if matrix.columns is None else matrix.inputs
    size = spec.quantized_size(layer + matrix.name, outputs, inputs, all_inputs, cut)
    if size and not matrix.is_sensitive:
        return Weights(size.total, size.mapped if widened else 0)
    return _floats(spec, outputs * inputs, widened)


def _holds_tied_table_once(spec: ModelSpec, widened: bool) -> bool:
    """The CPU's kernels read embeddings out of the packed head. A card's head is the stored table,
    unless the card converts it, as a V100 does bfloat16."""
    if spec.device == "cpu":
        return not widened
    return (
        spec.stored_dtype == spec.dtype or DTYPE_BYTES[spec.stored_dtype] > DTYPE_BYTES[spec.dtype]
    )


def _floats(spec: ModelSpec, count: int, widened: bool = False) -> Weights:
    stored, widest = DTYPE_BYTES[spec.stored_dtype], DTYPE_BYTES[spec.dtype]
    if spec.device != "cpu":
        return Weights(count * widest, 0)
    return Weights(count * (_FLOAT if widened else min(stored, widest)), 0)


def _sum(parts: Iterator[Weights]) -> Weights:
    return Weights(*map(sum, zip(*parts, strict=True)))
