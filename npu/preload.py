"""What a fork server imports, so that a forked worker imports nothing slow. Free of torch.

Importing these starts no thread and runs no tensor operation: neither would survive the fork.
"""

PRELOAD: tuple[str, ...] = ("npu.language", "npu.vision")
