"""What the conf puts in place of the model's config.json and generation_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu.config.config_file import Config, ModelError, read_json, section

_ROPE_NAMES = ("rope_parameters", "rope_scaling")
_TRAINED_ROPE = ("rope_theta", "mrope_section")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A nested config such as `text_config` is merged, and any other value is replaced.

    An empty table removes its key.
    """
    if "text_config" in config:
        config, overrides = _for_the_language_model(config, overrides)
    changed = dict(config)
    for key, value in overrides.items():
        if key in ("text_config", "vision_config") and isinstance(value, dict):
            changed[key] = with_overrides(section(config, key), value)
        else:
            changed[key] = value
    if overrides.keys() & {*_ROPE_NAMES, "rope_theta"}:
        changed.pop("rope_scaling", None)
        changed["rope_parameters"] = _rope(config, dict(overrides))
    return {key: value for key, value in changed.items() if value != {}}


def sampling_defaults(folder: Path, source: str, overrides: Mapping[str, Any]) -> Config | None:
    """None if the model's own file applies as it is. `source` is model.generation_config."""
    if source == "auto" and not overrides:
        return None
    for key in overrides.keys() - {*_SAMPLING, "do_sample"}:
        raise ModelError(f"model.sampling.{key} is not one of {', '.join(_SAMPLING)}")
    file = (folder if source == "auto" else Path(source).expanduser()) / "generation_config.json"
    is_absent = source == "none" or (source == "auto" and not file.exists())
    # A temperature would mean nothing beside the file's do_sample = false.
    samples = {"do_sample": True} if "temperature" in overrides else {}
    merged = ({} if is_absent else read_json(file)) | samples | dict(overrides)
    return {key: value for key, value in merged.items() if value != {}}


def _for_the_language_model(config: Config, overrides: Mapping[str, Any]) -> tuple[Config, Config]:
    """Model cards give overrides at the top, and transformers 5 saves those keys below it."""
    text = section(config, "text_config")
    rope = {*_ROPE_NAMES, "rope_theta"}
    inherited = {key: v for key, v in overrides.items() if key in text or key in rope}
    if overrides.keys() & _ROPE_NAMES:  # the top's old scaling would disagree with the new one
        config = {key: value for key, value in config.items() if key not in _ROPE_NAMES}
    nested = inherited | section(dict(overrides), "text_config")
    return config, {**overrides, "text_config": nested}


def _rope(config: Config, overrides: Config) -> Config:
    """Either name replaces the scaling under both, and leaves the trained base and sections."""
    old = section(config, "rope_parameters") | section(config, "rope_scaling")
    new: Config = {}
    for name in overrides.keys() & _ROPE_NAMES:
        old = {key: old[key] for key in _TRAINED_ROPE if key in old}
        new |= section(overrides, name)
    return old | {key: overrides[key] for key in overrides.keys() & {"rope_theta"}} | new
