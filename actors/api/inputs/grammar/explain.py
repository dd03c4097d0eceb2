"""Rewrites llguidance's errors so that they tell a client which keyword to change."""

import re

from actors.api.inputs.grammar.json_schema import Schema, locate

_MAX_LINES = 4
_MAX_LINE_LENGTH = 200

# Parts of llguidance's messages, and the schema keyword that each is about but does not name.
_KEYWORDS = {
    "regex parse error": '"pattern"',
    "lookarounds not supported": '"pattern"',
    "Failed to generate regex for": '"minimum" or "maximum"',
    "min/maxProperties": '"minProperties" or "maxProperties"',
    "Invalid type": '"type"',
    "circular references": '"$ref"',
    "Pointer '": '"$ref"',
    "Anchor '": '"$ref"',
    "Resource '": '"$ref"',
}


def explain(problem: str, schema: Schema | None) -> str:
    """`schema` is the one that was compiled, if it was a schema."""

    def named(keyword: str, value: object = None) -> str:
        path = locate(schema or {}, keyword, value)
        return f'"{keyword}" at {_shortened(path)}' if path else f'"{keyword}"'

    problem = re.split("<non-verbose/>|<backtrace>", problem)[0].strip()
    if problem.startswith("NoExtension"):
        return "no text can match it"
    if "symbols.len()" in problem:
        return "the grammar would have over 65,000 symbols; use fewer properties or tools"
    if schema is not None:
        if found := re.match(r"Unimplemented keys: \[(.*)\]", problem):
            keywords = re.findall(r'"([^"]+)"', found[1])
            return f"there is no support for {' or '.join(map(named, keywords))}"
        if found := re.match("Unknown format: (.*)", problem):
            return f"there is no support for {found[1][:100]!r} as {named('format', found[1])}"
        if problem.startswith("oneOf constraints"):
            return f'{named("oneOf")} has alternatives that may overlap; use "anyOf"'
        for sign, keyword in _KEYWORDS.items():
            if sign in problem:
                problem = f"{keyword}: {problem}"
                break
    # An error may quote the source several times over, with the reason in between.
    lines = [" ".join(line.split()) for line in problem.splitlines() if line.strip(" ^")]
    return " ".join(map(_shortened, lines[:_MAX_LINES]))


def _shortened(line: str) -> str:
    half = _MAX_LINE_LENGTH // 2
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"
