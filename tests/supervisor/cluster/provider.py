"""How a toy's host gets ready."""

import os

from supervisor.runtime.actor import CannotStart


async def provide(wanted, clock):
    has = os.environ.get("TOY_MODEL", "")
    if has != wanted.decode():
        raise CannotStart(f"its model is {has!r}")
    return b"found there"
