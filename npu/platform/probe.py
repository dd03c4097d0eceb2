"""`python -m npu.platform.probe KIND` prints a Survey, so the supervisor need not load torch."""

import sys
from importlib import import_module

import msgspec

from npu.platform.kinds import KINDS
from npu.platform.survey import Card, Survey


def look(kind: str) -> Survey:
    import torch

    extension = import_module(KINDS[kind].extension)
    runtime = torch.get_device_module(kind)
    if not runtime.is_available():
        return Survey(problem=f"torch {torch.__version__} sees no card")
    cards = []
    for card in map(runtime.get_device_properties, range(runtime.device_count())):
        # torch.cuda.is_bf16_supported() would count emulation.
        has_bfloat16 = (getattr(card, "major", None) or 0) >= KINDS[kind].bfloat16_since
        cards.append(Card(card.name, card.total_memory, has_bfloat16))
    version = getattr(extension, "__version__", None) or torch.version.cuda
    return Survey(tuple(cards), f"{KINDS[kind].extension} {version}")


if __name__ == "__main__":
    try:
        survey = look(sys.argv[1])
    except Exception as error:
        survey = Survey(problem=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    print("\n" + msgspec.json.encode(survey).decode(), flush=True)
