"""A checkpoint with the shape of Qwen2.5-VL-7B and random weights, written without a network.

`python -m npu.full_check.random_model FOLDER LAYERS SHRINK` writes it. The layers share their
random matrices, which keeps the writing short, but each has norms of its own.
"""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from npu.full_check.messages import SPECIAL_TOKENS

_HEAD_DIM, _TOWER_HEAD_DIM, _PATCH = 128, 80, 14
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 3136,
    "max_pixels": 3211264,
    "patch_size": _PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.25] * 3,
}

Tensors = dict[str, Tensor]


class RandomModel:
    """For a trial, `shrink` divides every width, and `layers` scales the tower's depth too."""

    def __init__(self, layers: int = 28, shrink: int = 1) -> None:
        self._layers, self._depth = layers, layers * 8 // 7
        self._kv_heads, self._tower_heads = max(4 // shrink, 1), max(16 // shrink, 1)
        self._heads = max(28 // shrink // self._kv_heads, 1) * self._kv_heads
        self._hidden, self._inner = self._heads * _HEAD_DIM, 18944 // shrink
        self._tower, self._tower_inner = self._tower_heads * _TOWER_HEAD_DIM, 3420 // shrink
        self._vocab, self._shrink = 152064 // shrink, shrink
        self._generator = torch.Generator().manual_seed(0)

    def write(self, folder: Path) -> None:
        files = {f"{index}.safetensors": part for index, part in enumerate(self._parts())}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(save_file, files.values(), (folder / name for name in files)))
        ids = self._write_tokenizer(folder)
        weight_map = {name: file for file, tensors in files.items() for name in tensors}
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
        contents = {
            "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
            "config.json": self._config(ids),
            "preprocessor_config.json": _PROCESSOR | {"max_pixels": 3211264 // self._shrink},
            "tokenizer_config.json": tokenizer | {"chat_template": _TEMPLATE},
        }
        for name, value in contents.items():
            (folder / name).write_text(json.dumps(value))

    def _config(self, ids: dict[str, int]) -> dict[str, object]:
        return {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": self._layers,
            "hidden_size": self._hidden,
            "intermediate_size": self._inner,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._kv_heads,
            "vocab_size": self._vocab,
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
            "tie_word_embeddings": False,
            "bos_token_id": ids["endoftext"],
            "eos_token_id": ids["im_end"],
            "image_token_id": ids["image_pad"],
            "vision_start_token_id": ids["vision_start"],
            "vision_end_token_id": ids["vision_end"],
            "vision_config": {
                "depth": self._depth,
                "fullatt_block_indexes": sorted({*range(7, self._depth, 8), self._depth - 1}),
                "hidden_size": self._tower,
                "intermediate_size": self._tower_inner,
                "num_heads": self._tower_heads,
                "out_hidden_size": self._hidden,
            },
        }

    def _parts(self) -> Iterator[Tensors]:
        hidden, keys = self._hidden, self._kv_heads * _HEAD_DIM
        layer = self._linear("self_attn.o_proj", hidden, hidden)
        for name, outputs in {"q": hidden, "k": keys, "v": keys}.items():
            layer |= self._linear(f"self_attn.{name}_proj", outputs, hidden, bias=True)
        layer |= self._mlp(hidden, self._inner, bias=False)
        for i in range(self._layers):
            norms = self._norms(hidden, "input_layernorm", "post_attention_layernorm")
            yield {f"model.layers.{i}.{name}": each for name, each in (layer | norms).items()}
        yield {"model.embed_tokens.weight": self._noise(self._vocab, hidden, deviation=1)}
        yield self._linear("lm_head", self._vocab, hidden) | self._norms(hidden, "model.norm")
        yield from self._tower_parts()

    def _tower_parts(self) -> Iterator[Tensors]:
        width, merged = self._tower, 4 * self._tower
        block = self._linear("attn.qkv", 3 * width, width, bias=True)
        block |= self._linear("attn.proj", width, width, bias=True)
        block |= self._mlp(width, self._tower_inner, bias=True)
        for i in range(self._depth):
            tensors = block | self._norms(width, "norm1", "norm2")
            yield {f"visual.blocks.{i}.{name}": each for name, each in tensors.items()}
        filters = self._noise(width, 3, 2, _PATCH, _PATCH, deviation=0.03)
        yield (
            {"visual.patch_embed.proj.weight": filters}
            | self._norms(width, "visual.merger.ln_q")
            | self._linear("visual.merger.mlp.0", merged, merged, bias=True)
            | self._linear("visual.merger.mlp.2", self._hidden, merged, bias=True)
        )

    def _mlp(self, width: int, inner: int, *, bias: bool) -> Tensors:
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        parts = (self._linear(f"mlp.{name}_proj", *shapes[name], bias=bias) for name in shapes)
        return {name: tensor for part in parts for name, tensor in part.items()}

    def _linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Tensors:
        weight = {f"{name}.weight": self._noise(outputs, inputs, deviation=inputs**-0.5)}
        return weight | {f"{name}.bias": self._noise(outputs, deviation=0.1)} if bias else weight

    def _norms(self, width: int, *names: str) -> Tensors:
        return {f"{name}.weight": 1 + self._noise(width, deviation=0.3) for name in names}

    def _noise(self, *shape: int, deviation: float) -> Tensor:
        bound = deviation * 3**0.5
        values = torch.empty(shape, dtype=torch.bfloat16)
        return values.uniform_(-bound, bound, generator=self._generator)

    def _write_tokenizer(self, folder: Path) -> dict[str, int]:
        """Text is read byte by byte, and every other token is written as its own number."""
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
        words = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        words += (f"<{token}>" for token in range(len(words), self._vocab - len(SPECIAL_TOKENS)))
        tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL_TOKENS])
        tokenizer.save(str(folder / "tokenizer.json"))
        return {name: len(words) + i for i, name in enumerate(SPECIAL_TOKENS)}


if __name__ == "__main__":
    RandomModel(int(sys.argv[2]), int(sys.argv[3])).write(Path(sys.argv[1]))
