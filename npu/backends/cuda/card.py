"""What the kernels' tiles depend on."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Card:
    capability: int  # 70 for a V100
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":  # Triton's interpreter
            return cls(80, 8)
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def has_matrix_units(self) -> bool:
        """Whether Triton can use the card's matrix units.

        Before Ampere its `dot` is float32 multiply-adds, and must be given float32: Triton 3.3
        cannot compile it for anything else.
        """
        return self.capability >= 80

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut each program's work so that the card is full."""
        return max(1, min(2 * self.multiprocessors // programs, most))
