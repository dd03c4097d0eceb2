"""Turns a Constraint into an llguidance grammar, and tries that out as an engine will use it.

Any of this may run for hours or overflow the stack, so only `worker.py` calls it.
"""

import json
import re
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from msgspec.structs import replace

from actors.api.errors import ApiError, invalid
from actors.api.inputs.grammar.constraint import (
    Calls,
    Choice,
    Constraint,
    Function,
    Grammar,
    Json,
    Regex,
    Whitespace,
)
from actors.api.inputs.grammar.explain import explain
from actors.api.inputs.grammar.json_schema import Schema, SchemaError, prepare
from actors.api.inputs.grammar.xml_call import Inexpressible, XmlCall, literal
from actors.api.inputs.reasoning import CLOSE_TAG, OPEN_TAG
from actors.api.inputs.tools.parameter_types import ParameterTypes
from actors.grammar_tokens import LIMITS

# The whitespace allowed between two JSON tokens. It is bounded, since a model may loop on blanks.
BLANKS = (" ", *("\n" + " " * indent for indent in range(5)))
MAX_BLANKS = 64  # under a client's own pattern

_MAX_FORCED_TOKENS = 64
# These need the engine to take tokens back, or to change how it samples.
_RULE_OPTION = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(stop|temperature)\s*=")
_GBNF_RULE = re.compile(r"(?m)^[ \t]*[\w-]+\s*::=")
_NUMERIC_ESCAPE = re.compile(r"\\[xuU]")

# One entry of llguidance's list of grammars.
_Part = dict[str, Any]


class GrammarBuilder:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        specials = filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
        self._special = {tokenizer.decode_str([token]): token for token in specials}
        self._special_initials = {spelling[:1] for spelling in self._special if spelling}

    def build(self, constraint: Constraint) -> str:
        """Raises ApiError, naming the field and the keyword at fault."""
        if isinstance(constraint, Calls):
            start, parts = self._calls(constraint)
        else:
            start, parts = "start: @answer", {"answer": self._part(constraint)}
        grammar = self._assemble(start, parts)
        if problem := self._try(grammar):
            if isinstance(constraint, Calls) and constraint.in_xml:
                return self.build(replace(constraint, in_xml=False))  # which names the keyword
            if isinstance(constraint, Calls):
                self._blame_a_part(constraint)
            raise _refusal(constraint, explain(problem, parts.get("answer", {}).get("json_schema")))
        if constraint.think is None:
            return grammar
        # The answer was tried alone, since a trial would not get past the free text before it.
        return self._assemble(self._after_think_block(start, constraint), parts)

    def _after_think_block(self, start: str, constraint: Constraint) -> str:
        """`start` with a think block before it, exactly as ReasoningStream will read one."""
        opening = "" if constraint.think == "opened" else self._tag(OPEN_TAG)
        if OPEN_TAG in self._special and CLOSE_TAG in self._special:
            closing = self._special[CLOSE_TAG]
            ends = ",".join(map(str, [closing, *self._tokenizer.eos_tokens]))
            block = f"think: {opening} <[^{ends}]>* <[{closing}]>"
        else:
            opening = opening and literal(OPEN_TAG)
            block = f"think[lazy]: {opening} /(?s:.*)/ {literal(CLOSE_TAG)}"
        # ReasoningStream drops two newlines, so an answer that may begin with one needs both.
        otherwise = constraint.otherwise if isinstance(constraint, Calls) else constraint
        gap = r'"\n\n"' if isinstance(otherwise, Regex | Choice | Grammar) else r"/\n\n?/?"
        optional = "?" if constraint.think == "optional" else ""
        reply = start.replace("start:", "reply:", 1)
        return "\n".join([f"start: (think {gap}){optional} reply", block, reply])

    def _assemble(self, start: str, parts: dict[str, _Part]) -> str:
        # llguidance tokenizes text that the grammar forces, and would turn a user's "<|im_end|>"
        # into the special token. Without forcing, the model spells it with ordinary tokens.
        text = json.dumps(parts, ensure_ascii=False)
        if _NUMERIC_ESCAPE.search(text) or any(char in text for char in self._special_initials):
            start = '%llguidance {"no_forcing": true}\n' + start
        grammars = [{"lark_grammar": start}, *({"name": k} | part for k, part in parts.items())]
        return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))

    def _try(self, grammar: str) -> str:
        """The error that every request would meet, found by running up to the first real choice."""
        matcher = self._matcher(grammar)
        for _ in range(_MAX_FORCED_TOKENS):
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            if matcher.is_stopped() or mask.bit_count() != 1:
                break
            matcher.consume_token(mask.bit_length() - 1)
        return matcher.get_error() or "".join(matcher.get_grammar_warnings()[:1])

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)

    def _part(self, constraint: Json | Regex | Choice | Grammar) -> _Part:
        match constraint:
            case Json():
                return self._json(_schema(constraint), constraint.whitespace)
            case Regex():
                return {"lark_grammar": f"start: {_regex(constraint)}"}
            case Choice():
                options = " | ".join(map(literal, constraint.options))
                return {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
            case Grammar():
                return {"lark_grammar": _lark(constraint)}

    def _json(self, schema: Schema, whitespace: Whitespace | None) -> _Part:
        pattern = "|".join(BLANKS) if whitespace is None else self._bounded(whitespace)
        options = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
        return {"json_schema": schema | {"x-guidance": options}}

    def _bounded(self, whitespace: Whitespace) -> str:
        """Narrows an unbounded whitespace pattern to the default blanks that it matches."""
        pattern = _regex(whitespace)
        if problem := self._matcher(f"start: {pattern}").get_error():
            raise invalid(whitespace.param, f"is invalid: {explain(problem, None)}")
        if self._can_match(rf"{pattern} & ~/[ \t\r\n]*/"):
            # \s is a likely spelling, and covers more than JSON's whitespace.
            if self._can_match(rf"{pattern} & ~/\s*/"):
                raise invalid(whitespace.param, "matches more than whitespace")
        elif not self._can_match(rf"{pattern} & ~/[ \t\r\n]{{0,{MAX_BLANKS}}}/"):
            return whitespace.pattern
        return "|".join(each for each in BLANKS if self._can_match(f"{pattern} & {literal(each)}"))

    def _can_match(self, terminal: str) -> bool:
        matcher = self._matcher(f"start: TEXT\nTEXT: {terminal}")
        matcher.compute_bitmask()
        return not matcher.is_error()

    def _calls(self, calls: Calls) -> tuple[str, dict[str, _Part]]:
        # JSON parts can be told apart after their first byte only if they skip the same blanks.
        whitespace = calls.otherwise.whitespace if isinstance(calls.otherwise, Json) else None
        values: dict[str, str] = {}
        parts = {
            f"call{index}": self._call(function, calls, whitespace, values)
            for index, function in enumerate(calls.functions)
        }
        opening, closing = map(self._tag, calls.tags) if calls.tags else ("", "")
        gap = literal("\n") if calls.tags else ""
        more = f"({literal(calls.separator)} {opening} call){{0,{calls.most - 1}}}"
        rules = [
            f"calls: call {more if calls.most > 1 else ''}",
            f"call: {gap} ({' | '.join(f'@{name}' for name in parts)}) {gap} {closing}",
        ]
        parts |= {name: self._json(json.loads(text), whitespace) for text, name in values.items()}
        starts = [f"{opening} calls"]
        if calls.otherwise == "prose":
            # Prose is what ToolCallStream will not take for a call, whose arguments nobody checked.
            prose = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"
            starts.append("PROSE")
            if calls.think:  # or else a block could pass as prose, and hide the start of a call
                prose += rf" & ~(/\s*/ {literal(OPEN_TAG)} /(?s:.*)/)"
            if calls.tags:
                prose += f" & ~(/(?s:.*)/ {literal(calls.tags[0])} /(?s:.*)/)"
                if calls.tags[0] in self._special:
                    starts.append(f"PROSE {opening} calls")
                else:  # The lexer is greedy, so a tag in text has to be one lexeme with the prose.
                    starts[0] = "PROSE_AND_TAG calls"
                    rules.append(f"PROSE_AND_TAG: PROSE {opening}")
            rules.append(f"PROSE: {prose}")
        elif calls.otherwise is not None:
            starts.append("@answer")
            parts["answer"] = self._part(calls.otherwise)
        return "\n".join([f"start: {' | '.join(starts)}", *rules]), parts

    def _call(
        self,
        function: Function,
        calls: Calls,
        whitespace: Whitespace | None,
        values: dict[str, str],
    ) -> _Part:
        """`values` gets the schema of each JSON value that a call in XML has, with its name."""

        def json_rule(schema: Schema) -> str:
            return "@" + values.setdefault(json.dumps(schema), f"value{len(values)}")

        if calls.in_xml:
            types = ParameterTypes(function.schema)
            with suppress(Inexpressible):
                call = XmlCall(_schema(function), types, json_rule, self._can_match)
                return {"lark_grammar": call.lark(function.name)}
        return self._json(_call_schema(function, calls.arguments_key), whitespace)

    def _tag(self, spelling: str) -> str:
        """To llguidance every added token like <this> is special, and text never matches it."""
        token = self._special.get(spelling)
        return literal(spelling) if token is None else f"<[{token}]>"

    def _blame_a_part(self, calls: Calls) -> None:
        """Raises ApiError for the first tool, or the answer, that also fails alone."""
        for function in calls.functions:
            schema = _schema(function)
            grammar = self._assemble("start: @alone", {"alone": self._json(schema, None)})
            if problem := self._try(grammar):
                raise _refusal(function, explain(problem, schema))
        if calls.otherwise is not None and calls.otherwise != "prose":
            self.build(calls.otherwise)


def _schema(source: Json | Function) -> Schema:
    schema: Schema = json.loads(source.schema)
    try:
        prepare(schema, arguments=isinstance(source, Function))
    except SchemaError as error:
        raise _refusal(source, str(error)) from None
    return schema


def _call_schema(function: Function, arguments_key: str) -> Schema:
    # With an $id the parameters are a document of their own, in which "#/$defs/..." is looked up.
    arguments = _schema(function) | {"$id": "urn:vigil:arguments"}
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, arguments_key: arguments},
        "required": ["name", arguments_key],
        "additionalProperties": False,
    }


def _lark(grammar: Grammar) -> str:
    if _GBNF_RULE.search(grammar.source):
        try:
            return gbnf_to_lark(grammar.source)
        except Exception as error:  # The converter raises nothing narrower.
            raise _refusal(grammar, f"it is not valid GBNF: {str(error)[:300]}") from None
    if option := _RULE_OPTION.search(grammar.source):
        raise _refusal(grammar, f'the rule option "{option[1]}" is not supported')
    return grammar.source


def _regex(source: Regex | Whitespace) -> str:
    pattern = source.pattern
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise invalid(source.param, "ends in a backslash that escapes nothing")
    # \d is ASCII, as clients who go on to call int() expect.
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _refusal(source: Constraint | Function, reason: str) -> ApiError:
    whose = f"of the tool {source.name!r} " if isinstance(source, Function) else ""
    code = "invalid_json_schema" if isinstance(source, Json | Function) else None
    message = f"{source.param} {whose}cannot be enforced: {reason}"
    return ApiError(400, message, code=code, param=source.param)
