"""Reads the actors' replies about a request."""

from typing import TypeVar

from actors.api.errors import ApiError
from actors.api.inputs.query import Prompt
from actors.api.lifecycle.attempt import Attempt, Rerouted
from actors.messages import GrammarFailed, ImageRefused, Preempted, Reply, Scored, Token

T = TypeVar("T")


async def expect(attempt: Attempt, kind: type[T], prompt: Prompt) -> T:
    reply = await next_reply(attempt, prompt)
    assert isinstance(reply, kind), reply
    return reply


async def next_reply(attempt: Attempt, prompt: Prompt) -> Reply | Token:
    """The next reply. Stores any prompt scores, and raises ApiError if the request is at fault."""
    while True:
        match reply := await attempt.next():
            case Scored(start=start, scores=scores):
                prompt.scores[start - 1 :] = scores
            case Preempted():
                raise Rerouted
            case ImageRefused(index=index, reason=reason):
                param = prompt.images[index].param
                raise ApiError(400, f"{param}: {reason}", code="invalid_image", param=param)
            case GrammarFailed(reason=reason):
                message = f"The output's grammar could not be followed: {reason}"
                raise ApiError(400, message, code="invalid_grammar", param=prompt.grammar_param)
            case _:
                return reply
