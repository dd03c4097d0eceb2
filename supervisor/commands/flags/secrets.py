"""Takes keys and passwords out of this process's command line, which every user can read."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from itertools import dropwhile

# A name as in --api-key, admin.key or decode.env.HF_TOKEN, or a URL with a user in it. It errs on
# the side of hiding, and applies before the flags are parsed, so it covers a mistyped flag too.
_SENSITIVE = re.compile(r"key|password|secret|token(?![si])|@", re.IGNORECASE)


def hide_secrets() -> None:
    """Erases what `ps` shows, from the first argument that may hold or introduce a secret.

    setproctitle is no use here, since it does nothing in an empty environment.
    """
    # The arguments lie end to end, from where libc's pointer to the first one says.
    start = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "program_invocation_name").value
    whole, secret = _size(sys.orig_argv), _size(secret_tail(sys.argv[1:]))
    if 0 < secret < whole:
        ctypes.memset(start + whole - secret, 0, secret)


def secret_tail(arguments: Sequence[str]) -> list[str]:
    return list(dropwhile(lambda word: not _SENSITIVE.search(word), arguments))


def _size(arguments: Sequence[str]) -> int:
    return sum(len(os.fsencode(word)) + 1 for word in arguments)
