"""What a fork server imports, so that a forked worker imports nothing slow. Free of torch.

Importing these starts no thread and runs no tensor operation: neither would survive the fork.
An accelerator's workers are never forked. A spare process imports these, and opens no card.
"""

from npu.config.spec import ModelSpec
from npu.platform.kinds import KINDS


def preload(spec: ModelSpec) -> tuple[str, ...]:
    common: tuple[str, ...] = ("npu.runner.language",)
    if kind := KINDS.get(spec.device):
        common += (kind.extension, kind.backend.partition(":")[0])
    if (vision := spec.family.vision) is None:
        return common
    own = (name.partition(":")[0] for name in (vision.images, vision.tower))
    return (*common, "npu.runner.vision", *own)
