"""Dense Qwen3: Llama, with an RMSNorm on each query and key head."""

from npu.config.config_file import Config, flag, require
from npu.config.parts.attention import AttentionSpec
from npu.config.parts.block import BlockSpec
from npu.config.text_spec import TextSpec, read_text
from npu.models import qwen2
from npu.models.family import Family


def attention(config: Config) -> AttentionSpec:
    bias = flag(config, "attention_bias")
    return AttentionSpec(qkv_bias=bias, output_bias=bias, qk_norm=True)


def _read(config: Config) -> TextSpec:
    config = qwen2.DEFAULTS | {"head_dim": 128} | config
    require(config, "model_type", "qwen3")
    qwen2.require_full_attention(config)
    return read_text(config, BlockSpec(attention(config)))


FAMILY = Family(_read)
