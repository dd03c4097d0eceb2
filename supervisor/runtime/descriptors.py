"""Notices that this process is running out of file descriptors.

The watch has to poll, since libuv silently closes the connections that it cannot accept.
"""

import math
import os
import resource

_NEARLY_ALL = 0.95
# A shortage that returns sooner than this is the same one, and is not reported again.
_QUIET_S = 60.0


class DescriptorWatch:
    def __init__(self) -> None:
        self._short_at = -math.inf

    def new_shortage(self, now: float) -> str | None:
        """Describes each shortage once. Call it several times a second."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            os.close(in_use := os.dup(2))  # the kernel gives out the lowest free number
        except OSError:
            in_use = limit
        if in_use < _NEARLY_ALL * limit:
            return None
        last, self._short_at = self._short_at, now
        if now - last < _QUIET_S:
            return None
        return (
            f"{in_use} of its {limit} file descriptors are in use, and new connections are "
            "dropped while none is free; raise the limit on open files (ulimit -Hn)"
        )
