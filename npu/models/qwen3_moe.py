"""Qwen3-MoE, Qwen3-VL-MoE and Qwen3.5-MoE: the dense families, with experts in place of the MLP."""

from collections.abc import Callable

from npu.config.config_file import Config, ModelError, convert, flag, require, section
from npu.config.parts.block import BlockSpec
from npu.config.parts.experts import ExpertsSpec
from npu.config.parts.mlp import MlpSpec
from npu.config.text_spec import Count, TextSpec, read_text
from npu.models import qwen3, qwen3_5
from npu.models.family import Family
from npu.models.qwen3_vl import config as qwen3_vl

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_VL_DEFAULTS = _DEFAULTS | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 0,  # the hidden size over the heads
    "max_position_embeddings": 128000,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_3_5_DEFAULTS = qwen3_5.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _parts(config: Config, renormalize: bool) -> Callable[[int], BlockSpec]:
    attention, experts = qwen3.attention(config), ExpertsSpec.read(config, renormalize=renormalize)
    dense = convert(config.get("mlp_only_layers", []), list[int], "config.json: mlp_only_layers")
    step = convert(config.get("decoder_sparse_step", 1), Count, "config.json: decoder_sparse_step")
    return lambda i: BlockSpec(attention, MlpSpec() if i in dense or (i + 1) % step else experts)


def _read(config: Config) -> TextSpec:
    config = _DEFAULTS | config
    require(config, "model_type", "qwen3_moe")
    if flag(config, "use_sliding_window"):
        raise ModelError(
            "config.json: sliding-window attention (use_sliding_window) is not supported"
        )
    return read_text(config, _parts(config, flag(config, "norm_topk_prob")))


def _read_vl(config: Config) -> TextSpec:
    """transformers always renormalizes here, whatever the config says."""
    config = config | {"text_config": _VL_DEFAULTS | section(config, "text_config")}
    return qwen3_vl.read_language_model(config, lambda text: _parts(text, renormalize=True))


def _read_3_5(config: Config) -> TextSpec:
    def experts(text: Config) -> ExpertsSpec:
        shared = text["shared_expert_intermediate_size"]
        return ExpertsSpec.read(text, renormalize=True, shared_width=shared)

    return qwen3_5.read_language_model(config, experts, _3_5_DEFAULTS)


FAMILY = Family(_read)
VL_FAMILY = qwen3_vl.family(_read_vl)
QWEN3_5_FAMILY, QWEN3_5_TEXT_FAMILY = qwen3_5.families(_read_3_5)
