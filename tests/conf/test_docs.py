import re
import tomllib
from pathlib import Path

import msgspec

from conf.keys import KEYS
from conf.schema import Conf, ModelConf

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


def documented_defaults():
    words = {"unset": None, "required": "required"}
    defaults = {}
    for key, cell in re.findall(r"^\| `(\w+\.\w+)` \| (.+?) \|", PAGE, re.MULTILINE):
        defaults[key] = words[cell] if cell in words else tomllib.loads(f"v={cell[1:-1]}")["v"]
    for tables, base, names in re.findall(r"^\| (`\[.+?) \| `\[(\w+)\]` \| (.+) \|", PAGE, re.M):
        for name in re.findall(r"\w+", names):
            assert f"{base}.{name}" in KEYS
            defaults |= {f"{table}.{name}": None for table in re.findall(r"\w+", tables)}
    return defaults


def test_the_manual_lists_exactly_the_schemas_keys_with_their_defaults():
    tables = msgspec.to_builtins(Conf(ModelConf(name="required")))
    assert documented_defaults() == {
        f"{table}.{key}": value for table, values in tables.items() for key, value in values.items()
    }
