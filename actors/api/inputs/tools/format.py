"""How a model writes a call of a tool."""

import json
import re
from enum import Enum

HERMES_TAGS = ("<tool_call>", "</tool_call>")


class ToolFormat(Enum):
    # Qwen and Hermes: <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>
    HERMES = "hermes"
    # Qwen3.5 and Qwen3-Coder, between the same tags: <function=f><parameter=a>1</parameter>...
    XML = "xml"
    # {"name": ..., "parameters": {...}}, perhaps after <|python_tag|>, which is not text
    LLAMA3 = "llama3"
    # The template knows none of these. We describe the tools ourselves, and ask for Hermes' format.
    PLAIN = "plain"

    @classmethod
    def of(cls, chat_template_source: str) -> "ToolFormat":
        source = chat_template_source
        if not re.search(r"\{[{%][^}]*\btools\b", source):
            return cls.PLAIN
        if all(tag in source for tag in (HERMES_TAGS[0], "<function=", "<parameter=")):
            return cls.XML
        # Some templates put other XML between Hermes' tags.
        if HERMES_TAGS[0] in source and not re.search("<function=|<arg_key>", source):
            return cls.HERMES
        if "<|start_header_id|>" in source and re.search(r'"parameters\\?"', source):
            return cls.LLAMA3
        return cls.PLAIN

    @property
    def native(self) -> bool:
        """Whether the template is to be given the tools."""
        return self is not ToolFormat.PLAIN

    @property
    def tags(self) -> tuple[str, str] | None:
        return None if self is ToolFormat.LLAMA3 else HERMES_TAGS

    @property
    def arguments_key(self) -> str:
        return "parameters" if self is ToolFormat.LLAMA3 else "arguments"

    @property
    def separator(self) -> str:
        """What stands between parallel calls."""
        return "; " if self is ToolFormat.LLAMA3 else "\n"

    def write(self, name: str, arguments: object) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.tags[0]}\n{call}\n{self.tags[1]}" if self.tags else call
