import re
from pathlib import Path
from typing import get_args

from actors.messages import FaultCode

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "operations.md").read_text(encoding="utf-8")


def in_source(pattern, *packages):
    files = (file for package in packages for file in (ROOT / package).rglob("*.py"))
    return {word for file in files for word in re.findall(pattern, file.read_text("utf-8"))}


def in_first_column(heading):
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|([^|]*)", section)[1:])))


def test_every_error_code_has_its_cause_and_cure():
    codes = in_source(r'code="(\w+)"', "actors") | set(get_args(FaultCode))
    assert len(codes) > len(get_args(FaultCode))
    assert codes - in_first_column("From an error to its cure") == set()


def test_every_event_is_explained():
    events = in_source(r'(?:events\.record|Note)\(\s*"(\w+)"', "actors", "supervisor")
    assert "unkillable" in events
    assert events - in_first_column("Events") == set()
