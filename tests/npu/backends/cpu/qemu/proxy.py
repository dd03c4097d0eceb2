"""Stands for a module of kernels, and has driver.cpp make its calls."""

import builtins
import struct
import subprocess
from dataclasses import dataclass

import numpy as np


@dataclass
class Call:
    name: str
    arguments: tuple


class Proxy:
    """An operation is bound only when it is run, so it reads its arrays afresh each time."""

    def __init__(self, *command):
        self._driver = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def function(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "run":
            return self._run
        if name in ("strip_width", "has_fast_shorts"):
            return lambda *arguments: self._ask(Call(name, arguments))
        return lambda *arguments: Call(name, arguments)

    def _run(self, operations, first, threads):
        """Runs only one, since the next may read an array that this one writes."""
        return first + self._ask(Call("run", ((operations[first],), 0, threads)))

    def _ask(self, call):
        arrays = []
        self._driver.stdin.write(_encode(call, arrays))
        self._driver.stdin.flush()
        answer = self._receive().decode()
        for array in arrays:
            if written := self._receive():
                array[...] = np.frombuffer(written, array.dtype).reshape(array.shape)
        if answer.startswith("!"):
            kind, _, message = answer[1:].partition(":")
            raise getattr(builtins, kind)(message)
        return int(answer)

    def _receive(self):
        (size,) = struct.unpack("q", self._driver.stdout.read(8))
        return self._driver.stdout.read(size)


def _sized(data):
    return struct.pack("q", len(data)) + data


def _encode(value, arrays):
    match value:
        case None:
            return b"N"
        case int() | float():
            return b"n" + struct.pack("d", value)
        case str():
            return b"s" + _sized(value.encode())
        case tuple():
            items = b"".join(_encode(item, arrays) for item in value)
            return b"t" + struct.pack("q", len(value)) + items
        case Call():
            return b"c" + _sized(value.name.encode()) + _encode(value.arguments, arrays)
    if not value.flags.c_contiguous:
        raise ValueError("an array is not contiguous")
    arrays.append(value)
    parts = (value.dtype.char.encode(), np.array(value.shape, np.int64).tobytes(), value.tobytes())
    return b"a" + struct.pack("q", value.itemsize) + b"".join(map(_sized, parts))
