"""Qwen2 and Qwen2.5: Llama, with a bias on queries, keys and values."""

from npu.config.config_file import Config, ModelError, convert, require
from npu.config.parts.attention import AttentionSpec
from npu.config.parts.block import BlockSpec
from npu.config.text_spec import TextSpec, read_text
from npu.models.family import Family

DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
}
PARTS = BlockSpec(AttentionSpec(qkv_bias=True))


def require_full_attention(config: Config) -> None:
    """The published configs all set `sliding_window`, and then leave it unused."""
    if "dual_chunk_attention_config" in config:
        raise ModelError("config.json: dual_chunk_attention_config is not supported")
    if "layer_types" in config:
        windowed = any(
            kind != "full_attention" for kind in convert(config["layer_types"], list[str])
        )
    else:
        full, layers = (convert(config[k], int) for k in ("max_window_layers", "num_hidden_layers"))
        windowed = config.get("use_sliding_window", False) and full < layers
    if windowed:
        raise ModelError(
            "config.json: sliding-window attention (use_sliding_window, layer_types) "
            "is not supported"
        )


def _read(config: Config) -> TextSpec:
    config = DEFAULTS | config
    require(config, "model_type", "qwen2")
    require_full_attention(config)
    return read_text(config, PARTS)


FAMILY = Family(_read)
