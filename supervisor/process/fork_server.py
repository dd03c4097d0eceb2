"""A process that has done its imports, and forks actors on request.

The fork server may only import. After a single threaded matmul here, its children would hang in
OpenMP. It forks twice and the supervisor adopts the actor, so that losing this process costs no
actor.

A spare is a fork server that never forks, since an accelerator's libraries do not survive that. It
becomes the actor itself.
"""

import gc
import importlib
import os
import time
from typing import NoReturn

import msgspec

from supervisor.process.auxiliary_main import Owner
from supervisor.process.linux import die_with_parent, set_title
from supervisor.runtime import bootstrap


class Setup(msgspec.Struct, frozen=True):
    preload: tuple[str, ...]
    spare: bool


def serve(owner: Owner) -> None:
    """Answers each BootArgs with the new actor's process id."""
    setup, supervisor = owner.args(Setup), os.getppid()
    gc.disable()  # imports make many objects and little garbage
    for module in setup.preload:
        importlib.import_module(module)
    # Children's collections then leave these objects alone, and their pages stay shared.
    gc.freeze()
    gc.enable()
    owner.ready()
    while True:
        boot_args, fds = owner.receive_with_fds(bootstrap.BootArgs)
        if setup.spare:
            owner.send(os.getpid())
            owner.close()
            _become_actor(boot_args, fds)
        owner.send(_fork_twice(supervisor, owner, boot_args, fds))
        for fd in fds:
            os.close(fd)


def _fork_twice(
    supervisor: int, owner: Owner, boot_args: bootstrap.BootArgs, fds: list[int]
) -> int:
    reader, writer = os.pipe()
    if (between := os.fork()) == 0:
        try:
            owner.close()
            os.close(reader)
            between = os.getpid()
            if (pid := os.fork()) == 0:
                os.close(writer)
                while os.getppid() == between:
                    time.sleep(0.001)
                die_with_parent(supervisor)
                _become_actor(boot_args, fds)
            os.write(writer, str(pid).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(between, 0)
    with open(reader, "rb") as pipe:
        return int(pipe.read())


def _become_actor(boot_args: bootstrap.BootArgs, fds: list[int]) -> NoReturn:
    set_title(boot_args.name)
    bootstrap.main(boot_args, *fds)
