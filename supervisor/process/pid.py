"""A child process that can be signalled safely, and whose exit can be awaited."""

import asyncio
import os
import signal
import threading
from typing import ClassVar


class Pid:
    """A child of this process. Until we reap it its id cannot be reused, so signals are safe."""

    watched: ClassVar[set[int]] = set()

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.watched.add(pid)
        loop = asyncio.get_running_loop()
        self.status: asyncio.Future[int] = loop.create_future()

        def watch() -> None:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            if not loop.is_closed():
                loop.call_soon_threadsafe(reap)

        def reap() -> None:
            self.watched.remove(pid)
            self.status.set_result(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        # Not a pidfd, which the 4.19 kernels of many Ascend hosts lack.
        threading.Thread(target=watch, name=f"wait-{pid}", daemon=True).start()

    def signal(self, number: int) -> None:
        if not self.status.done():
            os.kill(self.pid, number)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"
