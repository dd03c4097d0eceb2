"""What a family says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu.config.config_file import Config
from npu.config.text_spec import TextSpec

if TYPE_CHECKING:
    from npu.models.registry import VisionSpec


@dataclass(frozen=True, slots=True)
class VisionHalf:
    # From the folder, config.json and the operator's processor options.
    read: Callable[[Path, Config, Mapping[str, Any]], "VisionSpec"]
    # Raises OptionError for processor options that its published models would refuse.
    check_options: Callable[[Mapping[str, Any]], object]
    # What the chat template writes for an image.
    placeholder: str
    # How the names of its tensors begin. All the others are the language model's.
    tensors: tuple[str, ...]
    # The classes that run it, as "module:name", so that only a tree that needs them imports them.
    images: str
    tower: str
    # What its own template writes around the placeholder, for a checkpoint that has a text model's.
    frame: str = "{}"


@dataclass(frozen=True, slots=True)
class Family:
    read_text: Callable[[Config], TextSpec]
    # Where a checkpoint may keep the language model, the longer name first.
    text_prefixes: tuple[str, ...] = ("model",)
    vision: VisionHalf | None = None
