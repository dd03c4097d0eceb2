"""What a fork server imports, so that a forked worker imports nothing slow. Free of torch.

Importing these starts no thread and runs no tensor operation: neither would survive the fork.
"""

from npu.spec import ModelSpec


def preload(spec: ModelSpec) -> tuple[str, ...]:
    if (vision := spec.family.vision) is None:
        return ("npu.language",)
    own = (name.partition(":")[0] for name in (vision.images, vision.tower))
    return ("npu.language", "npu.vision", *own)
