"""Llama, from 1 to 3.3, and the models that share its architecture, such as SmolLM2."""

from npu.config.config_file import Config, flag, require
from npu.config.parts.attention import AttentionSpec
from npu.config.parts.block import BlockSpec
from npu.config.parts.mlp import MlpSpec
from npu.config.text_spec import TextSpec, read_text
from npu.models.family import Family


def read_llama(config: Config) -> TextSpec:
    require(config, "model_type", "llama")
    bias, mlp_bias = (flag(config, key) for key in ("attention_bias", "mlp_bias"))
    attention = AttentionSpec(qkv_bias=bias, output_bias=bias)
    return read_text(config, BlockSpec(attention, MlpSpec(mlp_bias)))


FAMILY = Family(read_llama)
