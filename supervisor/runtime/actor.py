"""What an actor's author writes: state, and handlers that do not wait."""

from typing import Any, ClassVar

from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity, Load, Notice
from supervisor.runtime.context import Context


class CannotStart(Exception):
    """Raised from `start` when a restart would fail in the same way. The message is one line."""


class Actor:
    """The base of every actor. An exception in a method or a spawned task ends the process."""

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
        """Handles a message from another actor. An incarnation delivers none after its `Down`."""

    def notice(self, notice: Notice) -> None:
        """Handles a notice about a monitored actor. One may come while `start` is running."""

    def load(self) -> Load:
        return Load()

    def answer(self, topic: str) -> object:
        """The JSON for a question from the admin port."""
        raise NotImplementedError(topic)

    async def drain(self) -> None:
        """Finishes pending work before the tree stops. Supervision continues until this returns."""

    async def stop(self, why: str) -> None:
        """Runs last, drained or not.

        The process exits when this returns, or is killed in seconds.
        """
