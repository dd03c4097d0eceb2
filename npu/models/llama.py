"""Llama, from 1 to 3.3, and the models that share its architecture, such as SmolLM2."""

from npu.config.config_file import Config, require
from npu.config.text_spec import TextSpec, read_text
from npu.models.family import Family


def read_llama(config: Config) -> TextSpec:
    require(config, "model_type", "llama")
    bias = config.get("attention_bias", False)
    return read_text(
        config, qkv_bias=bias, output_bias=bias, mlp_bias=config.get("mlp_bias", False)
    )


FAMILY = Family(read_llama)
