"""Qwen3.5, 3.6 and 3.8: most layers mix by a gated delta net, and the rest by gated attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from npu.config.config_file import Config, ModelError, convert, flag, require, section
from npu.config.parts.attention import AttentionSpec
from npu.config.parts.block import BlockSpec
from npu.config.parts.delta_net import DeltaNetSpec
from npu.config.parts.experts import ExpertsSpec
from npu.config.parts.mlp import MlpSpec
from npu.config.text_spec import Count, TextSpec, read_text
from npu.models.family import Family
from npu.models.qwen3_vl import config as qwen3_vl

DEFAULTS: Config = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}
VISION_TOKENS = (248056, 248057)


def read_language_model(
    config: Config,
    mlp: Callable[[Config], MlpSpec | ExpertsSpec] = lambda text: MlpSpec(),
    defaults: Config = DEFAULTS,
) -> TextSpec:
    """`mlp` chooses every layer's MLP from the language model's section, or from a flat config."""
    own = qwen3_vl.text_config(config) if section(config, "text_config") else config
    own = defaults | own
    require(own, "attn_output_gate", True)
    require(own, "output_gate_type", "swish")
    bias = flag(own, "attention_bias")
    full = BlockSpec(AttentionSpec(bias, bias, qk_norm=True, is_gated=True), mlp(own))
    sizes = {key: value for key, value in own.items() if key.startswith("linear_")}
    linear = BlockSpec(convert(sizes, DeltaNetSpec), full.mlp)
    blocks = [full if is_full else linear for is_full in _full_attention(own)]
    return read_text(
        own,
        blocks.__getitem__,
        norm_offset=1.0,
        mrope_section=(11, 11, 10),
        mrope_interleaved=True,
        rotated_share=0.25,
    )


def _full_attention(config: Config) -> list[bool]:
    """Whether each layer has attention."""
    layers = convert(config["num_hidden_layers"], Count, "config.json: num_hidden_layers")
    if "layer_types" in config:
        kinds = list[Literal["full_attention", "linear_attention"]]
        named = convert(config["layer_types"], kinds, "config.json: layer_types")
        chosen = [each == "full_attention" for each in named]
    else:
        interval = convert(config.get("full_attention_interval", 4), Count)
        chosen = [layer % interval == 0 for layer in range(1, layers + 1)]
    if len(chosen) != layers or not any(chosen):
        raise ModelError(f"config.json: layer_types must list {layers} layers, with full attention")
    return chosen


def mtp_layer(text: TextSpec) -> BlockSpec:
    return next(block for block in text.blocks if isinstance(block.mixer, AttentionSpec))


def families(read: Callable[[Config], TextSpec]) -> tuple[Family, Family]:
    """The model with its vision tower, and as trainers save the language model alone."""
    whole = qwen3_vl.family(read, VISION_TOKENS)
    alone = Family(read, whole.text_prefixes, mtp_layer=mtp_layer)
    return replace(whole, mtp_layer=mtp_layer), alone


FAMILY, TEXT_FAMILY = families(read_language_model)
