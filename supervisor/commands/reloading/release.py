"""A release is a conf and a model as they were read at one time."""

import argparse
import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from ssl import SSLContext
from typing import Self

from msgspec.structs import replace

from actors.planning.download import download, pin_weights
from conf.loader import ConfError
from conf.reloading import Effect, effects
from conf.schema import Conf
from npu.config import hub
from npu.config.identity import fingerprint
from npu.config.spec import ModelSpec
from supervisor.admin.listeners import tls_context
from supervisor.commands.flags.model import choose_model
from supervisor.commands.flags.settings import load_conf, missing_extras
from supervisor.runtime.clock import AwakeClock


@dataclass(frozen=True)
class CommandLine:
    # What `parse` gave at the start. It reads the files of --config.
    flags: argparse.Namespace
    parse: Callable[[], argparse.Namespace]

    def parse_again(self) -> argparse.Namespace:
        """Raises ConfError for a pipe, which would now be empty and so unset every key."""
        for name in filter(None, (self.flags.conf, *self.flags.configs)):
            if (file := Path(name).expanduser()).exists() and not file.is_file():
                raise ConfError(f"{name} is not a file, so it cannot be read again")
        return self.parse()


@dataclass(frozen=True)
class Release:
    written: Conf
    # With the values that were left to the memory plan, such as model.max_len = "auto".
    conf: Conf
    model: ModelSpec
    api_tls: SSLContext | None
    # A digest of the API's certificate and its key, which are renewed under the same names.
    certificate: bytes

    @classmethod
    def of(cls, written: Conf, conf: Conf, model: ModelSpec) -> Self:
        """Raises CannotListen."""
        tls = tls_context("api", conf.api.tls_cert, conf.api.tls_key)
        files = (Path(name) for name in (conf.api.tls_cert, conf.api.tls_key) if name)
        certificate = hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
        return cls(written, conf, model, tls, certificate)

    def read_again(self, command_line: CommandLine) -> Self:
        """The release that the same command line gives now.

        It blocks, and raises ConfError, ModelError or CannotListen.
        """
        flags = command_line.parse_again()
        written = load_conf(flags)
        changed = effects(self.written, written)
        if fixed := [key for key, effect in changed.items() if effect is Effect.FIXED]:
            raise ConfError(
                f"{', '.join(fixed)} cannot change while the server runs; "
                "undo that, or restart the server"
            )
        hub.follow_branch(written.model.name, written.model.revision, self.model.revision)
        return self.of(written, *choose_model(written, missing_extras(written), for_plan=False))

    async def pin(self, clock: AwakeClock) -> None:
        """Downloads the weights if need be, and reads their digests. Raises ModelError."""
        conf, settings = self.conf, self.conf.supervisor
        for name, model in (
            (conf.model.name, self.model),
            (conf.speculation.model, self.model.draft),
        ):
            if name and model and hub.missing_weights(folder := Path(model.folder)):
                await download(name, folder, clock, settings.download_timeout_s)
        await pin_weights(self.model, clock, settings.load_timeout_s)

    def over(self, running: Self, conf: Conf) -> Self:
        """This release for the workers that run already, which keep their model's pinned files."""
        return dataclasses.replace(self, conf=conf, model=running.model)

    def identity(self) -> dict[str, str | None]:
        return {
            "name": self.conf.model.served_names[0],
            "revision": self.model.revision,
            "fingerprint": fingerprint(self.model),
        }

    def differences(self, new: Self) -> dict[str, Effect]:
        """The keys that differ, and "model" if its files do. Both must be pinned."""
        found = effects(self.written, new.written)
        if self.certificate != new.certificate:
            found["api.tls_cert"] = Effect.API
        ours, theirs = ((each.model.folder, fingerprint(each.model)) for each in (self, new))
        # A key such as model.dtype explains another spec. Otherwise a file that it names does.
        is_explained = Effect.GENERATION in found.values()
        if ours != theirs or (self._spec() != new._spec() and not is_explained):
            found["model"] = Effect.GENERATION
        return found

    def _spec(self) -> ModelSpec:
        """The model without its files' stamps, which a `touch` or a copy of equal bytes changes."""
        draft = self.model.draft and replace(self.model.draft, descriptions={}, weights={})
        return replace(self.model, descriptions={}, weights={}, own_template=None, draft=draft)
