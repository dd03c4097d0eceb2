"""Finds a model in ModelScope's cache, or fetches it with ModelScope's client. Free of torch."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from tqdm import tqdm

from npu.config.config_file import ModelError
from npu.config.folder import SMALL_FILES, is_whole, missing_weights, weight_files, weight_forms

if TYPE_CHECKING:
    from modelscope_hub.types import FileInfo

_DEFAULT_BRANCH = "master"


def is_chosen() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


def older_download(name: str) -> Path | None:
    """The client has used each of these layouts, and wrote a name's dots as three underscores."""
    for parent in (_cache() / "hub/models", _cache() / "models", _cache(), _cache() / "hub"):
        for folder in (parent / name, parent / name.replace(".", "___")):
            if folder.is_dir():
                return folder
    return None


def locate(name: str, revision: str | None) -> Path:
    """The folder where today's client keeps the model, with its small files. Raises ModelError."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise ModelError(f"model.name: {name!r} is neither a folder nor a ModelScope id")
    if revision is not None and revision.startswith("."):
        raise ModelError(f"model.revision: {revision!r} is not a branch, tag or commit")
    snapshots = _cache() / "models" / name.replace("/", "--") / "snapshots"
    folder = snapshots.absolute() / quote(revision or _DEFAULT_BRANCH, safe="")
    has_config = (folder / "config.json").exists()
    if has_config and is_whole(folder):
        return folder
    try:
        repository = _Repository(name, folder)
    except ModelError:
        if has_config and not missing_weights(folder):
            return folder  # It lacks only files that the model may not have.
        raise
    if "config.json" not in repository.files:
        raise ModelError(f"model.name: {name} on ModelScope has no config.json")
    for path in repository.small_files():
        repository.fetch(path)
    return folder


def fetch_weights(name: str, folder: Path, bar: Callable[..., "tqdm[None]"]) -> None:
    """`folder` is from `locate`, and `bar` draws one file's progress. Raises ModelError."""
    repository = _Repository(name, folder)
    # A branch is not a commit, so it may have moved since the small files were fetched.
    if not all(map(repository.has_intact, repository.small_files())):
        raise ModelError(f"model.name: {name} changed on ModelScope just now; start again")
    first = [each for each in weight_forms(folder) if each in repository.files][:1]
    for path in first:
        repository.fetch(path, bar)
    # Check the files that are here too: an interrupted download may have been of an older commit.
    for path in weight_files(folder):
        if path not in first:
            repository.fetch(path, bar)


class _Repository:
    """One listing of a model's files. Each file that is fetched must have its listed checksum."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder, self._revision = name, folder, unquote(folder.name)
        # The client would otherwise ask the cloud's metadata service where this host is.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        try:
            from modelscope_hub import HubApi, _download
        except ImportError:
            raise ModelError(
                f"model.name: VLLM_USE_MODELSCOPE is set, and {_cache()} has no {name}; run "
                "`pip install 'vigil-serve[modelscope]'` to have Vigil fetch it"
            ) from None
        # The client's own bar has no switch, and would write ten lines a second to the log.
        vars(_download)["tqdm"] = partial(tqdm, disable=True)
        with self._explained("the list of files"):
            self._api = HubApi()
            listed = self._api.list_repo_files(name, "model", revision=self._revision)
        self.files: dict[str, FileInfo] = {
            each.path: each for each in listed if not each.is_dir and _is_inside(each.path)
        }

    def small_files(self) -> list[str]:
        """config.json is last, so that a folder which has it has the others."""
        wanted = (
            path
            for path in self.files
            for pattern in SMALL_FILES
            if PurePosixPath("/", path).match(f"/{pattern}")
        )
        return sorted(wanted, key=lambda path: path == "config.json")

    def has_intact(self, path: str) -> bool:
        file, listed = self._folder / path, self.files[path]
        if not file.exists() or file.stat().st_size != listed.size:
            return False
        return listed.sha256 in (None, hashlib.sha256(file.read_bytes()).hexdigest())

    def fetch(self, path: str, bar: Callable[..., "tqdm[None]"] | None = None) -> None:
        from modelscope_hub import ProgressCallback

        if (listed := self.files.get(path)) is None:
            raise ModelError(f"model.name: {self._name} on ModelScope has no {path}")
        options = {"desc": path, "total": listed.size, "unit": "B", "unit_scale": True}
        with self._explained(path), bar(**options) if bar else tqdm(disable=True) as drawn:

            class Progress(ProgressCallback):
                def update(self, size: int) -> None:
                    drawn.update(size)

            self._api.downloader.download_file(
                self._name,
                "model",
                path,
                self._revision,
                local_dir=self._folder,
                expected_sha256=listed.sha256,
                file_size=listed.size,
                progress_callbacks=[Progress],
            )
            drawn.update(listed.size - drawn.n)  # what was here already

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        from modelscope_hub import errors

        at = "" if self._revision == _DEFAULT_BRANCH else f" at model.revision {self._revision}"
        try:
            yield
        except (errors.NotExistError, errors.AuthenticationError, errors.PermissionDeniedError):
            raise ModelError(
                f"model.name: {self._name} is not a folder, and ModelScope has no such model{at} "
                "(a private one needs MODELSCOPE_API_TOKEN)"
            ) from None
        except Exception as error:  # the client lets its HTTP library's errors through
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(
                f"model.name: cannot fetch {what} of {self._name}{at} from ModelScope: {cause}"
            ) from None


def _cache() -> Path:
    return Path(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in path.split("/")
