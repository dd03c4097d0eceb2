"""The interface of an API dialect: the format of its requests, answers, streams and errors.

Keys, limits, the memory budget, metrics, logs and fault handling are the same for every dialect.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from actors.api.errors import ApiError
from actors.api.inputs.request import ChatRequest, CompletionRequest, Options
from actors.api.inputs.served_model import ServedModel
from actors.api.outputs.delta import OutputDelta, Usage

Json = dict[str, object]
# The search for tool calls reads this many characters in the time that one object takes to write.
_CHARS_PER_OBJECT = 4


class Response(ABC):
    """Writes the answer to one request. It is used by one thread at a time.

    The methods of a stream return server-sent events. A stream is `events`, any number of times,
    and then either `closing` or `failure`.
    """

    def __init__(self, id: str, options: Options) -> None:
        self.id = id
        self.options = options

    @property
    def needs_usage(self) -> bool:
        """Whether the next call of `events` must be given the usage so far."""
        return False

    def cost(self, piece: OutputDelta) -> int:
        """About how many JSON objects it takes to write `piece`."""
        draws = len(piece.draws) * (1 + self.options.sampling.top_logprobs)
        return draws + len(piece.text) // _CHARS_PER_OBJECT

    @abstractmethod
    def whole(
        self, pieces: Sequence[OutputDelta], usage: Usage, *, first: bool = True, last: bool = True
    ) -> bytes:
        """The body, with one piece for each choice. Many large choices come in several calls."""

    @abstractmethod
    def events(self, pieces: Sequence[OutputDelta], usage: Usage | None) -> bytes:
        """The events for `pieces`. Empty if there is nothing to send yet."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """The bytes that tell this dialect's clients that a silent stream is alive."""

    @abstractmethod
    def closing(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Dialect:
    path: str
    # Returns the request and the writer of its answer, or raises ApiError, whatever the bytes.
    # It runs on a thread. The writer outlives the request, and must not keep its messages.
    read: Callable[[bytes, ServedModel], tuple[ChatRequest | CompletionRequest, Response]]
    error_body: Callable[[ApiError], Json]
    # The header in which clients expect the request's id. Every answer has x-request-id too.
    request_id_header: str = "x-request-id"


def named_event(type: str, **fields: object) -> bytes:
    """A server-sent event that has its type both in the `event:` line and in its JSON."""
    data = msgspec.json.encode({"type": type, **fields})
    return b"event: %b\ndata: %b\n\n" % (type.encode(), data)
