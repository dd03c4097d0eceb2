"""What an actor's author writes: state, and handlers that do not wait."""

from typing import Any, ClassVar

from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity, Load, Notice
from supervisor.runtime.context import Context


class CannotStart(Exception):
    """Raised from `start` when a restart would fail in the same way. The message is one line."""


class Actor:
    """An exception that leaves any of these methods, or a spawned task, ends the process."""

    # The type of the spec's `args`, and the union of the messages that the mailbox accepts.
    args_type: ClassVar[Any] = None
    inbox: ClassVar[Any] = None
    # Injected faults that this actor imitates itself, besides the common ones.
    faults: ClassVar[tuple[str, ...]] = ()

    def __init__(self, context: Context, args: Any) -> None:
        self.context = context

    async def start(self) -> None:
        """The actor is ready when this returns."""

    def receive(self, message: Any, sender: Identity, link: Link) -> None:
        """A message from another actor. None comes from an incarnation after its `Down`."""

    def notice(self, notice: Notice) -> None:
        """News of a monitored actor. It may come while `start` is still running."""

    def load(self) -> Load:
        return Load()

    def answer(self, topic: str) -> object:
        """The JSON for a question from the admin port."""
        raise NotImplementedError(topic)

    async def drain(self) -> None:
        """The tree is about to stop. Its actors are still supervised until this returns."""

    async def stop(self, why: str) -> None:
        """Its last words, drained or not. The process exits on return, or is killed in seconds."""
