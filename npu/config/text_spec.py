"""The language model's shape, in the terms that all the families share. Free of torch."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from npu.config.cache_spec import PagedKv, RecurrentState
from npu.config.config_file import Config, ModelError, convert, require, section
from npu.config.parts.block import BlockSpec
from npu.config.parts.experts import ExpertsSpec
from npu.config.parts.manifest import PartSpec, RmsNorm

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Scaling(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="rope_type"):
    """A rope scaling. An unknown setting would change the answers, so it is refused."""


class Unscaled(_Scaling, frozen=True, tag="default"):
    pass


class Llama3Scaling(_Scaling, frozen=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    trained_positions: Count = msgspec.field(name="original_max_position_embeddings")

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")


class Yarn(_Scaling, frozen=True, tag="yarn"):
    factor: Annotated[float, msgspec.Meta(ge=1)]
    trained_positions: Count = msgspec.field(name="original_max_position_embeddings")
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0


_SCALINGS: dict[str, type[_Scaling]] = {"default": Unscaled, "llama3": Llama3Scaling, "yarn": Yarn}
_SHARE = "partial_rotary_factor"
_TRAINED = (_SHARE, "rope_theta", "mrope_section", "mrope_interleaved")


class TextSpec(msgspec.Struct, frozen=True):
    """Fields carry config.json's names on the wire, and transformers' defaults for Llama."""

    layers: Count = msgspec.field(name="num_hidden_layers", default=32)
    hidden: Count = msgspec.field(name="hidden_size", default=4096)
    intermediate: Count = msgspec.field(name="intermediate_size", default=11008)
    heads: Count = msgspec.field(name="num_attention_heads", default=32)
    kv_heads: int = msgspec.field(name="num_key_value_heads", default=0)
    head_dim: int = 0
    vocab: Count = msgspec.field(name="vocab_size", default=32000)
    max_positions: Count = msgspec.field(name="max_position_embeddings", default=2048)
    norm_eps: float = msgspec.field(name="rms_norm_eps", default=1e-6)
    tied_embeddings: bool = msgspec.field(name="tie_word_embeddings", default=False)
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] = 10000.0
    rope_scaling: Unscaled | Llama3Scaling | Yarn = Unscaled()
    # The share of a head's values that is rotated, from its start.
    rotated_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    # M-RoPE: how many of a head's pairs are rotated by a token's time, its row and its column.
    mrope_section: tuple[Count, Count, Count] | None = None
    # Whether those pairs take turns, rather than lie in three runs.
    mrope_interleaved: bool = False
    # DeepStack: an image's embedding has a further part to add after each of so many first layers.
    deepstack_layers: int = 0
    # Every RMSNorm multiplies by its stored weight plus this.
    norm_offset: float = 0.0
    # The parts of each layer.
    blocks: tuple[BlockSpec, ...] = ()
    # The layer of the head for multi-token prediction, if the conf speculates with it.
    mtp: BlockSpec | None = None

    @property
    def parts(self) -> list[PartSpec]:
        """Every layer's mixer and MLP, in order."""
        return [part for block in self.blocks for part in (block.mixer, block.mlp)]

    @property
    def experts(self) -> ExpertsSpec | None:
        """The mixture of experts that its layers have, if any does."""
        return next((part for part in self.parts if isinstance(part, ExpertsSpec)), None)

    @property
    def caches(self) -> tuple[PagedKv | RecurrentState, ...]:
        """What each layer keeps of a sequence, and last the MTP head's."""
        return tuple(block.mixer.cache(self) for block in (*self.blocks, self.mtp) if block)

    @property
    def states(self) -> list[RecurrentState]:
        """The recurrent state of each layer that has one. All have one shape."""
        return [cache for cache in self.caches if isinstance(cache, RecurrentState)]

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotated_share)

    def norm(self, name: str, size: int | None = None) -> RmsNorm:
        """Declares a norm, by default of the residual stream."""
        return RmsNorm(name, size or self.hidden, self.norm_eps, self.norm_offset)


def read_text(
    config: Config,
    parts: BlockSpec | Callable[[int], BlockSpec],
    *,
    norm_offset: float = 0.0,
    mrope_section: tuple[int, int, int] | None = None,
    mrope_interleaved: bool = False,
    rotated_share: float | None = None,
) -> TextSpec:
    """Reads the shape. The family chooses the `parts`, for all layers or by a layer's index.

    It also passes the keywords, of which `mrope_section` and `rotated_share` are only defaults.
    """
    require(config, "hidden_act", "silu")
    require(config, "rope_interleaved", False)
    rope = _rope_settings(config)
    if rotated_share is None:
        require(config, _SHARE, 1.0)
    else:
        rotated_share = rope.pop(_SHARE, config.get(_SHARE, rotated_share))
    if _kind(rope) == "yarn" and "max_position_embeddings" in config:
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if mrope_interleaved:  # the family decides, and transformers ignores this setting
        rope.pop("mrope_interleaved", None)
    own = {
        "norm_offset": norm_offset,
        "blocks": (),
        "mtp": None,
        "rotated_share": 1.0 if rotated_share is None else rotated_share,
        "mrope_section": mrope_section and rope.pop("mrope_section", mrope_section),
        "mrope_interleaved": mrope_interleaved,
        "deepstack_layers": 0,
        "rope_theta": rope.pop("rope_theta", config.get("rope_theta", 10000.0)),
        "rope_scaling": _read_scaling(rope, multimodal=mrope_section is not None),
    }
    text = convert(config | own, TextSpec)
    text = msgspec.structs.replace(
        text,
        kv_heads=text.kv_heads or text.heads,
        head_dim=text.head_dim or text.hidden // text.heads,
        max_positions=max(text.max_positions, _stretched_positions(text)),
        blocks=tuple(parts(i) if callable(parts) else parts for i in range(text.layers)),
    )
    if text.kv_heads < 1 or text.heads % text.kv_heads:
        raise ModelError(f"config.json: {text.heads} heads cannot share {text.kv_heads} KV heads")
    if text.rotary_dim < 2 or text.rotary_dim % 2 or text.head_dim % 2:
        raise ModelError(f"config.json: a head size of {text.head_dim} cannot be rotated in pairs")
    if text.mrope_section and sum(text.mrope_section) != text.rotary_dim // 2:
        raise ModelError(
            f"config.json: mrope_section {list(text.mrope_section)} does not add up to "
            f"the {text.rotary_dim // 2} pairs of a head"
        )
    return text


def with_outer_scaling(config: Config) -> Config:
    """Moves a rope scaling from the top of a nested config to the language model's section.

    Model cards say to add YaRN at the top, and transformers 5 saves the language model below it.
    """
    text, outer = section(config, "text_config"), _rope_settings(config)
    if not text or not _scaling(outer):
        return config
    inner = _rope_settings(text)
    if _scaling(inner) and not _scaling(outer).items() <= _scaling(inner).items():
        raise ModelError(
            "config.json: the rope scaling at the top level differs from the one in text_config; "
            "remove one of them"
        )
    return config | {"text_config": text | {"rope_scaling": inner | outer | _scaling(outer)}}


def _rope_settings(config: Config) -> Config:
    """A `rope_scaling` that was added by hand leaves the trained base and sections in force."""
    added, saved = section(config, "rope_scaling"), section(config, "rope_parameters")
    return {key: saved[key] for key in _TRAINED if key in saved} | added if added else saved


def _kind(rope: Config) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def _scaling(rope: Config) -> Config:
    """The settings that stretch the context, which are none for a plain rope."""
    if _kind(rope) in ("default", "mrope"):
        return {}
    own = {key: value for key, value in rope.items() if key not in ("type", *_TRAINED)}
    return own | {"rope_type": _kind(rope)}


def _read_scaling(rope: Config, multimodal: bool) -> _Scaling:
    kind = _kind(rope)
    if kind == "mrope" and multimodal:
        kind = "default"
    if kind not in _SCALINGS:
        raise ModelError(
            f"config.json: rope scaling of type {kind!r} is not supported; "
            f"supported: {', '.join(_SCALINGS)}"
        )
    require(rope, "partial_rotary_factor", 1.0)
    settled = ("rope_type", "type", "partial_rotary_factor")
    settings = {key: value for key, value in rope.items() if key not in settled}
    return convert(settings, _SCALINGS[kind], f"config.json: rope scaling of type {kind!r}")


def _stretched_positions(text: TextSpec) -> int:
    """Qwen's way to turn YaRN on leaves max_position_embeddings at the trained length."""
    scaling = text.rope_scaling
    return int(scaling.factor * scaling.trained_positions) if isinstance(scaling, Yarn) else 0
