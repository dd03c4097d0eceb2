"""Finds the parts of a finished answer that its grammar could not fully enforce."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self, TypeGuard

from actors.api.inputs.grammar.constraint import Calls, Constraint, FinishedAnswer, Function, Json
from actors.api.inputs.grammar.json_schema import may_need_check
from actors.api.outputs.tool_calls import CallParser

Validate = Callable[[FinishedAnswer], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class AnswerCheck:
    constraint: Constraint
    validate: Validate
    tool_calls: CallParser | None

    @classmethod
    def of(
        cls, constraint: Constraint, validate: Validate, tool_calls: CallParser | None
    ) -> Self | None:
        """None if the grammar enforces everything."""
        sources: list[object] = [constraint]
        if isinstance(constraint, Calls):
            sources = [*constraint.functions, constraint.otherwise]
        return cls(constraint, validate, tool_calls) if any(map(_may_need_check, sources)) else None

    async def __call__(self, text: str) -> None:
        """`text` is the whole answer, without its reasoning. Raises ApiError."""
        for source, written in await asyncio.to_thread(self._parts, text):
            if _may_need_check(source):
                await self.validate(FinishedAnswer(source.param, source.schema, written))

    def _parts(self, text: str) -> list[tuple[object, str]]:
        """The arguments of each call with its tool, or else the text with what it follows."""
        if not isinstance(self.constraint, Calls):
            return [(self.constraint, text)]
        assert self.tool_calls is not None
        stream = self.tool_calls()
        functions = {function.name: function for function in self.constraint.functions}
        calls: list[tuple[object, str]] = []
        for delta in (*stream.push(text), *stream.finish()):
            if isinstance(delta, str):
                continue
            if delta.name is not None:
                calls.append((functions[delta.name], ""))
            calls[-1] = calls[-1][0], calls[-1][1] + delta.arguments
        return calls or [(self.constraint.otherwise, text)]


def _may_need_check(source: object) -> TypeGuard[Json | Function]:
    return isinstance(source, Json | Function) and may_need_check(source.schema)
