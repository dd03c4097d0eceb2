"""The config files of models that are too large to fetch, with their published shapes."""

import json
import math

import torch

from npu.backends.reference import ReferenceBackend
from npu.config.spec import read_spec
from npu.distributed.shard import Shard
from npu.models.decoder import Decoder
from tests.npu.shapes_only import ShapesOnly

_QWEN = {"vocab_size": 152064, "rope_theta": 1e6, "rms_norm_eps": 1e-6, "torch_dtype": "bfloat16"}
_QWEN_VL = _QWEN | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "max_position_embeddings": 128000,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False, "sym": True}


def _shape(layers, hidden, intermediate, heads, kv_heads):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _tower(intermediate, outputs):
    tower = {"depth": 32, "hidden_size": 1280, "num_heads": 16}
    return {
        "vision_config": tower | {"intermediate_size": intermediate, "out_hidden_size": outputs}
    }


def _qwen3_vl(architecture, text, deepstack=()):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    tower |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deepstack}
    common = {"dtype": "bfloat16", "rms_norm_eps": 1e-6, "max_position_embeddings": 262144}
    return {"architectures": [architecture], "text_config": common | text, "vision_config": tower}


_QWEN3_5 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
    },
}
_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_EXPERTS |= {"shared_expert_intermediate_size": 512}

# By the conf file that serves each.
CONFIGS = {
    "qwen2.5-vl-7b-epd": _QWEN_VL | _shape(28, 3584, 18944, 28, 4) | _tower(3420, 3584),
    "qwen2.5-vl-72b-tp4": _QWEN_VL | _shape(80, 8192, 29568, 64, 8) | _tower(3456, 8192),
    "qwen2-32b-gptq": {
        **_QWEN,
        **_shape(64, 5120, 27648, 40, 8),
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "max_position_embeddings": 32768,
        "torch_dtype": "float16",
        "quantization_config": GPTQ,
    },
    "llama-3.2-1b-cpu": {
        **_shape(16, 2048, 8192, 32, 8),
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    },
    "qwen3-vl-8b-epd": _qwen3_vl(
        "Qwen3VLForConditionalGeneration",
        _shape(36, 4096, 12288, 32, 8) | {"vocab_size": 151936, "head_dim": 128, "rope_theta": 5e6},
        deepstack=(8, 16, 24),
    ),
    "qwen3.5-27b-w8a8": _qwen3_vl(
        "Qwen3_5ForConditionalGeneration",
        _QWEN3_5 | _shape(64, 5120, 17408, 24, 4) | {"linear_num_value_heads": 48},
    ),
    "qwen3.5-35b-a3b": _qwen3_vl(
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN3_5 | _shape(40, 2048, 512, 16, 2) | _EXPERTS | {"linear_num_value_heads": 32},
    ),
}


def write_config(folder, name, **changes):
    """Returns `folder`, which then has the model's config files and nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIGS[name] | changes
    (folder / "config.json").write_text(json.dumps(config))
    if "vision_config" in config:
        processor = {"min_pixels": 3136, "max_pixels": 12845056}
        if "text_config" in CONFIGS[name]:
            processor = {"min_pixels": 65536, "max_pixels": 16777216, "patch_size": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return describe_w8a8(folder) if name.endswith("w8a8") else folder


def describe_w8a8(folder):
    """Adds ModelSlim's description, as its recipe for Qwen3.5 has it: delta nets stay in floats."""
    names = [f"self_attn.{each}_proj" for each in "qkvo"]
    names += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    layers = range(read_spec(folder).text.layers)
    kinds = {f"model.layers.{i}.{name}.weight": "W8A8_DYNAMIC" for i in layers for name in names}
    (folder / "quant_model_description.json").write_text(json.dumps(kinds))
    return folder


def write_zeros(folder):
    """Adds a language model's weights, as a sparse file: all zeros, in no time and no room."""
    header, size = {}, 0

    class Recorder(ShapesOnly):
        def _check(self, name, shape, dtypes):
            nonlocal size
            dtype = super()._check(name, shape, dtypes)
            kind = {torch.int32: "I32", torch.bfloat16: "BF16", torch.float16: "F16"}[dtype]
            start, size = size, size + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, size]}
            return dtype

    spec = read_spec(folder)
    Decoder(spec, Shard.of(spec), Recorder(spec), ReferenceBackend(len))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return folder
