"""A process that has done its imports, and forks actors on request: `python -m` runs it.

It may only import. After a single threaded matmul here, its children would hang in OpenMP.
It forks twice and the supervisor adopts the actor, so that losing this process costs no actor.

A spare never forks, since an accelerator's libraries do not survive that. It becomes the actor.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import time
from typing import NoReturn

import msgspec

from supervisor.process.linux import die_with_parent, set_title
from supervisor.runtime import bootstrap

# Only the supervisor acts on these, also when they are sent to the whole process group.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GROUP_SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)


def serve(supervisor: int, requests: socket.socket, preload: list[str], *, spare: bool) -> None:
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    die_with_parent(supervisor)
    set_title("spare" if spare else "fork server")
    requests.set_inheritable(False)
    gc.disable()  # imports make many objects and little garbage
    try:
        for module in preload:
            importlib.import_module(module)
    except Exception as error:
        requests.send(f"{type(error).__name__}: {error}".encode()[:4000])
        raise
    # Children's collections then leave these objects alone, and their pages stay shared.
    gc.freeze()
    gc.enable()
    requests.send(b"0")
    while True:
        request, fds, _, _ = socket.recv_fds(requests, 4096, 8)
        if not request:
            return
        boot_args = msgspec.msgpack.decode(request, type=bootstrap.BootArgs)
        if spare:
            with requests:
                requests.send(str(os.getpid()).encode())
            bootstrap.main(boot_args, *fds)
        requests.send(str(_fork_twice(supervisor, requests, boot_args, fds)).encode())
        for fd in fds:
            os.close(fd)


def _fork_twice(
    supervisor: int, requests: socket.socket, boot_args: bootstrap.BootArgs, fds: list[int]
) -> int:
    reader, writer = os.pipe()
    if (between := os.fork()) == 0:
        try:
            requests.close()
            os.close(reader)
            between = os.getpid()
            if (pid := os.fork()) == 0:
                os.close(writer)
                _become_actor(supervisor, between, boot_args, fds)
            os.write(writer, str(pid).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(between, 0)
    with open(reader, "rb") as pipe:
        return int(pipe.read())


def _become_actor(
    supervisor: int, between: int, boot_args: bootstrap.BootArgs, fds: list[int]
) -> NoReturn:
    while os.getppid() == between:
        time.sleep(0.001)
    die_with_parent(supervisor)
    bootstrap.main(boot_args, *fds)


if __name__ == "__main__":
    mode, parent, requests_fd, *modules = sys.argv[1:]
    serve(int(parent), socket.socket(fileno=int(requests_fd)), modules, spare=mode == "spare")
