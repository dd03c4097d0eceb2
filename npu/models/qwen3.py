"""Dense Qwen3: Llama, with an RMSNorm on each query and key head."""

from npu.config.config_file import Config, require
from npu.config.text_spec import TextSpec, read_text
from npu.models import qwen2
from npu.models.family import Family


def _read(config: Config) -> TextSpec:
    config = qwen2.DEFAULTS | {"head_dim": 128} | config
    require(config, "model_type", "qwen3")
    qwen2.require_full_attention(config)
    bias = config.get("attention_bias", False)
    return read_text(config, qkv_bias=bias, output_bias=bias, qk_norm=True)


FAMILY = Family(_read)
