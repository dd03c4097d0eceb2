"""Writes a folder for each verdict, which outlives the server. Every method blocks."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

MAX_FILE_BYTES = 1 << 20
# Only folders with such a name are ever removed.
_OURS = re.compile(r"\d{8}T\d{6}\.\d{6}Z-.+")
_CUT = b"\n[cut]\n"


class Incidents:
    def __init__(self, folder: Path, most: int, common: Mapping[str, str]) -> None:
        """Each incident gets the files in `common` too. Raises OSError if none could be written."""
        self.most = most
        self._folder = folder.absolute()
        self._common = common
        self._folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._folder).close()

    def write(self, time: float, actor: str, files: Mapping[str, str]) -> Path:
        """Writes an incident, or raises OSError.

        The oldest go first, to free space on a full disk.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        ours = sorted(path for path in self._folder.iterdir() if _OURS.fullmatch(path.name))
        for old in ours[: max(0, len(ours) + 1 - self.most)]:
            shutil.rmtree(old)
        folder = self._folder / f"{datetime.fromtimestamp(time, UTC):%Y%m%dT%H%M%S.%f}Z-{actor}"
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir()
        try:
            for name, text in {**files, **self._common}.items():
                data = text.encode(errors="replace")
                if len(data) > MAX_FILE_BYTES:
                    data = data[: MAX_FILE_BYTES - len(_CUT)] + _CUT
                (partial / name).write_bytes(data)
            return partial.rename(folder)
        except OSError:
            # Not rmtree, which needs a file descriptor, and the lack of one may be the error.
            for name in {**files, **self._common}:
                (partial / name).unlink(missing_ok=True)
            partial.rmdir()
            raise
