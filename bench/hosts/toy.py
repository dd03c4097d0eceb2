"""An actor with no model, which gives its supervisor as much to watch as a busy engine does."""

import time

from supervisor.ipc.messages import Load
from supervisor.runtime.actor import Actor

_COUNTERS = 12


class Toy(Actor):
    _steps = 0

    async def start(self) -> None:
        self.context.spawn(self._work())

    def load(self) -> Load:
        return Load(1, 0, {f"counter_{index}": self._steps for index in range(_COUNTERS)})

    async def _work(self) -> None:
        worker = self.context.worker("model")

        def step_for_ever() -> None:
            while True:
                time.sleep(0.1)  # the supervisor looks no more often than this
                worker.tick("a layer")
                self._steps += 1

        await worker.run(step_for_ever)
