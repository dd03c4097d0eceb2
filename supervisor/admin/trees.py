"""What the admin port works on: one tree, and during a reload two."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from supervisor.tree.reconfigure import Changes, Conflict, Impossible, Outcome
from supervisor.tree.supervisor import Supervisor


@dataclass
class Reload:
    outcome: Outcome = field(default_factory=Outcome)
    step: str = "about to begin"
    # The conf keys that differ, and "model" if its files do.
    changed: list[str] = field(default_factory=list)
    # Its checks take time, so a refusal comes with the outcome.
    refusal: Impossible | Conflict | None = None
    failure: str | None = None


class Trees(Protocol):
    under_way: Reload | None

    @property
    def current(self) -> Supervisor:
        """The tree that gets new requests."""

    @property
    def others(self) -> Sequence[Supervisor]:
        """The trees that a reload is starting or draining."""

    def changes(self) -> Changes:
        """The changes of the current tree. Raises Conflict during a reload."""

    def reload(self, force: bool) -> Reload:
        """Begins a reload, or raises Conflict."""
