"""Checks the options of an image processor. Free of torch."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec

Pixels = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Scale = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_Shift = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
_PER_CHANNEL = msgspec.Meta(min_length=3, max_length=3)

# The types of the options that all of transformers' image processors have.
COMMON: dict[str, Any] = {
    "do_resize": bool,
    "resample": Annotated[int, msgspec.Meta(ge=0, le=5)],
    "do_rescale": bool,
    "rescale_factor": _Scale,
    "do_normalize": bool,
    "image_mean": _Shift | Annotated[list[_Shift], _PER_CHANNEL],
    "image_std": _Scale | Annotated[list[_Scale], _PER_CHANNEL],
    "do_convert_rgb": bool,
}


class OptionError(Exception):
    """A processor option is unknown or unusable. The message names it."""


class Options:
    """The operator's options, laid over those saved with the model. Raises OptionError."""

    def __init__(
        self, saved: Mapping[str, Any], options: Mapping[str, Any], types: Mapping[str, Any]
    ) -> None:
        for key in options:
            if "." in key:
                raise OptionError(f"model.processor.{key} must be written without quotes")
        self.asked = dict(flatten(options))
        for key in self.asked.keys() - types.keys():
            within = [name for name in types if name.startswith(f"{key}.")]
            (nearest,) = difflib.get_close_matches(key, within or types, n=1, cutoff=0)
            raise OptionError(
                f"unknown key model.processor.{key}; nearest: model.processor.{nearest}"
            )
        self.values = {key: value for key, value in flatten(saved) if key in types} | self.asked
        for key, value in self.values.items():
            try:
                self.values[key] = msgspec.convert(value, types[key])
            except msgspec.ValidationError as error:
                raise self.refusal(key, error) from None

    def refusal(self, key: str, why: object) -> OptionError:
        source = "model.processor." if key in self.asked else "the model's image processor: "
        return OptionError(f"{source}{key}: {why}")


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
