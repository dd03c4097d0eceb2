"""The description that each model family gives of itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu.config.config_file import Config
from npu.config.parts.block import BlockSpec
from npu.config.text_spec import TextSpec

if TYPE_CHECKING:
    from npu.models.registry import VisionSpec


@dataclass(frozen=True, slots=True)
class VisionHalf:
    # Reads the vision spec from the folder, config.json and the operator's processor options.
    read: Callable[[Path, Config, Mapping[str, Any]], "VisionSpec"]
    # Raises OptionError for processor options that its published models would refuse.
    check_options: Callable[[Mapping[str, Any]], object]
    # What the chat template writes for an image.
    placeholder: str
    # The prefixes of the vision tensors' names. All other tensors are the language model's.
    tensors: tuple[str, ...]
    # The classes that run it, as "module:name", so that only a tree that needs them imports them.
    images: str
    tower: str
    # What the family's template writes around the placeholder, for a checkpoint with a text
    # template.
    frame: str = "{}"


@dataclass(frozen=True, slots=True)
class Family:
    read_text: Callable[[Config], TextSpec]
    # Where a checkpoint may keep the language model, the longer name first.
    text_prefixes: tuple[str, ...] = ("model",)
    vision: VisionHalf | None = None
    # The parts of the one layer of its head for multi-token prediction, if it has such a head.
    mtp_layer: Callable[[TextSpec], BlockSpec] | None = None
