"""Random language models of real sizes, for measuring speed, written at the disk's pace."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.checkpoints import builders
from bench.checkpoints.builders import Config
from npu.config.parts.manifest import Matrix, PerExpert, RmsNorm, Values, declared
from npu.config.spec import ModelSpec, read_spec
from npu.distributed.shard import Shard

_POOL = (1 << 23) + 9  # random values, which the tensors take in turn
_SHAPE = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim vocab_size"


def _config(model_type: str, *shape: int, **rest: object) -> Config:
    shared = {"model_type": model_type, "torch_dtype": "bfloat16", "tie_word_embeddings": True}
    return shared | dict(zip(_SHAPE.split(), shape, strict=True)) | rest


CONFIGS = {
    # Qwen3-MoE's layers at the sizes of Granite 3B-A800M, since the smallest Qwen3-MoE has 30B.
    "moe-3b": _config(
        "qwen3_moe",
        *(32, 1536, 24, 8, 64, 49152),
        num_experts=40,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        norm_topk_prob=True,
    ),
    "qwen3.5-2b": _config(
        "qwen3_5_text",
        *(24, 2048, 8, 2, 256, 248320),
        architectures=["Qwen3_5ForCausalLM"],
        intermediate_size=6144,
        linear_num_value_heads=16,
    ),
}


def write(folder: Path, config: Config) -> ModelSpec:
    builders.write_qwen_tokenizer(folder, builders.STRING_CONTENT)
    (folder / "config.json").write_text(json.dumps(config))
    spec = read_spec(folder)
    shapes, header, size = dict(_tensors(spec)), {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)) * 0.02
    pool, at = noise.bfloat16().view(torch.uint16).numpy(), 0
    ones = (
        torch.ones(max(spec.text.hidden, spec.text.head_dim)).bfloat16().view(torch.uint16).numpy()
    )
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            left = math.prod(shape)
            if name.endswith("norm.weight"):
                file.write(ones[:left].data)
                continue
            while left:
                file.write((values := pool[at : at + left]).data)
                at, left = (at + len(values)) % _POOL, left - len(values)
    return spec


def _tensors(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    text, shard = spec.text, Shard.of(spec)
    yield "model.embed_tokens.weight", (text.vocab, text.hidden)
    yield "model.norm.weight", (text.hidden,)
    for i, block in enumerate(text.blocks):
        layer = f"model.layers.{i}."
        for tensor in declared((block.mixer.tensors(text, shard), block.mlp.tensors(text, shard))):
            match tensor:
                case Matrix():
                    yield f"{layer}{tensor.name}.weight", (tensor.outputs, tensor.inputs)
                case PerExpert():
                    for each in map(tensor.of, tensor.own):
                        yield f"{layer}{each.name}.weight", (each.outputs, each.inputs)
                case RmsNorm():
                    yield f"{layer}{tensor.name}.weight", (tensor.size,)
                case Values():
                    yield layer + tensor.name, tensor.shape
