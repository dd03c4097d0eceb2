"""A soak's conf file, which changes so that a reload starts a new generation of the same model."""

import tomllib
from pathlib import Path
from urllib.error import HTTPError

import tomli_w

from bench.soak.legs import PATIENCE_S
from supervisor.drill.server import ONE_TILE, Server


class ChangingConf:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "soak.toml"
        self.reloads = 0
        self._tables = tomllib.loads((Path(__file__).parents[2] / ONE_TILE).read_text())
        self._write()

    def reload(self, server: Server) -> list[str]:
        """Returns when the old generation has stopped, with any problem."""
        self.reloads += 1
        self._write()
        before = server.admin("/admin/actors")["generation"]
        try:
            server.admin("/admin/reload", {"wait": True}, PATIENCE_S)
        except HTTPError as error:
            return [f"a reload failed: {error.read().decode()}"]
        is_new = server.admin("/admin/actors")["generation"] > before
        return [] if is_new else ["a reload started no new generation"]

    def _write(self) -> None:
        harmless = {"supervisor": {"download_timeout_s": 120 + self.reloads}}
        self.path.write_text(tomli_w.dumps(self._tables | harmless))
