"""Checkpoints with the published shapes of Qwen2.5-VL, and no weights."""

import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_VOCAB = 152064
_SPECIAL = ("endoftext", "im_end", "vision_start", "vision_end", "image_pad")


class Model(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    tensor_parallel: int

    def write(self, folder: Path) -> Path:
        folder.mkdir()
        ids = _write_tokenizer(folder)
        config = {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": _VOCAB,
            "max_position_embeddings": 128000,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
            "eos_token_id": ids["im_end"],
            "image_token_id": ids["image_pad"],
            "vision_start_token_id": ids["vision_start"],
            "vision_end_token_id": ids["vision_end"],
            "vision_config": {"hidden_size": 1280, "out_hidden_size": self.hidden},
        }
        files = {
            "config.json": config,
            "preprocessor_config.json": {"min_pixels": 3136, "max_pixels": 3211264},
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": "<|im_end|>",
                "chat_template": "{{ messages[0].content }}",
            },
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        header = json.dumps({"none": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}})
        data = len(header).to_bytes(8, "little") + header.encode() + bytes(2)
        (folder / "model.safetensors").write_bytes(data)
        return folder


MODELS = {"7B": Model(28, 3584, 18944, 28, 4, 1), "72B": Model(80, 8192, 29568, 64, 8, 4)}


def _write_tokenizer(folder: Path) -> dict[str, int]:
    """Writes a tokenizer of bytes alone, since the stand-in card always samples token 0."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    return {name: len(letters) + i for i, name in enumerate(_SPECIAL)}
