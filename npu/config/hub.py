"""Finds a model's files: in a folder, in the hub's cache, or on a hub. Free of torch."""

import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)
from tqdm import tqdm

from npu.config import modelscope
from npu.config.config_file import ModelError
from npu.config.folder import (
    SMALL_FILES,
    is_whole,
    missing_weights,
    require_model,
    weight_forms,
)

__all__ = ["fetch_weights", "follow_branch", "locate", "missing_weights"]

log = logging.getLogger(__name__)

_ASK_S = 5.0
_OTHER_SOURCES = (
    "; if this host cannot reach Hugging Face, set HF_ENDPOINT to a mirror, "
    "or VLLM_USE_MODELSCOPE=true"
)


def locate(name: str, revision: str | None = None, *, for_plan: bool = False) -> Path:
    """The folder of the model's config and tokenizer files, which are fetched if need be.

    Links and branches are resolved here, once, so moving one later does not move a running tree.
    A model that is cached whole needs no network. Raises ModelError, also for a local folder that
    lacks weights, unless it is only `for_plan`.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.is_symlink() and not folder.exists():
            raise ModelError(
                f"model.name: {name} is a dangling link to {folder.readlink()}; "
                "mount or restore that folder, or point the link at the model"
            )
        if folder.exists():
            raise ModelError(f"model.name: {name} is a file; name the folder with its config.json")
        if name.startswith(("/", ".", "~")):
            raise ModelError(f"model.name: there is no folder {name}")
        on_modelscope = modelscope.is_chosen()
        older = modelscope.older_download(name) if on_modelscope and revision is None else None
        if older is None:
            return (modelscope.locate if on_modelscope else _from_hub)(name, revision)
        folder = older
    folder = folder.resolve()
    if revision not in (None, folder.name):
        raise ModelError(f"model.revision is set, but {folder} is a folder and has no revisions")
    require_model(folder, for_plan=for_plan)
    return folder


def _from_hub(name: str, revision: str | None) -> Path:
    with _explained(name, revision=revision):
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        cached = Path(config).parent if isinstance(config, str) else None
        if cached is not None and is_whole(cached):
            return cached
        with _without_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=list(SMALL_FILES))
            )


def follow_branch(name: str, revision: str | None, commit: str | None) -> None:
    """Makes `locate` give the commit that the branch has on the hub now, if that is not `commit`.

    A hub that cannot be asked changes nothing, so a host with no network can still reload its conf.
    Raises ModelError.
    """
    is_path = name.startswith(("/", ".", "~")) or Path(name).exists()
    is_fixed = commit is not None and revision == commit
    if is_path or is_fixed or constants.HF_HUB_OFFLINE or modelscope.is_chosen():
        return
    try:
        with _explained(name, "the latest commit", revision):
            latest = model_info(name, revision=revision, timeout=_ASK_S).sha
    except ModelError as error:
        log.warning("%s; the cached commit stays", error)
        return
    if latest != commit:
        with _explained(name, revision=revision), _without_bars():
            snapshot_download(name, revision=revision, allow_patterns=list(SMALL_FILES))


def fetch_weights(name: str, folder: Path, progress: Callable[[], None]) -> None:
    """Blocks until the weights are in `folder`, which `locate` gave. Raises ModelError."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["mininterval"] = 0.1 if sys.stderr.isatty() else 5  # a log keeps every redraw
            options.pop("name", None)  # known only to the hub's own bar
            options["disable"] = are_progress_bars_disabled()
            super().__init__(*args, **options)

        def update(self, n: float = 1) -> bool | None:
            progress()
            return super().update(n)

    if modelscope.is_chosen():
        modelscope.fetch_weights(name, folder, Bar)
        return

    def fetch(file: str) -> None:
        with _drawing_with(Bar) as options:
            # The folder is named after its commit, so the weights match the config in it.
            hf_hub_download(name, file, revision=folder.name, **options)

    # The first form that the hub has is the one that transformers would take.
    for file in weight_forms(folder) if missing_weights(folder) else ():
        with _explained(name, file), _unless_the_hub_lacks_it():
            fetch(file)
            break
    for file in missing_weights(folder):
        with _explained(name, file):
            fetch(file)


@contextmanager
def _without_bars() -> Iterator[None]:
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


@contextmanager
def _drawing_with(bar: type) -> Iterator[dict[str, Any]]:
    """The options with which a download reports to `bar`.

    The hub's client before 1.0, which transformers 4 demands, has no such option.
    """
    if "tqdm_class" in inspect.signature(hf_hub_download).parameters:
        yield {"tqdm_class": bar}
        return
    names = vars(sys.modules["huggingface_hub.utils.tqdm"])
    own, names["tqdm"] = names["tqdm"], bar
    try:
        yield {}
    finally:
        names["tqdm"] = own


@contextmanager
def _unless_the_hub_lacks_it() -> Iterator[None]:
    try:
        yield
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError):  # the hub could not be asked
            raise


@contextmanager
def _explained(
    name: str, file: str = "the config files", revision: str | None = None
) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError:
        raise ModelError(f"model.name: {name!r} is neither a folder nor a hub id") from None
    except errors.RevisionNotFoundError:
        raise ModelError(
            f"model.revision: {name} has no branch, tag or commit {revision}"
        ) from None
    except errors.GatedRepoError:
        raise ModelError(
            f"model.name: {name} is gated; accept its terms and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model (a private one needs HF_TOKEN)"
        raise ModelError(f"model.name: {name} is not a folder, and {cause}") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        cause = cause.removesuffix(".").removesuffix(": None")  # a refusal that gave no reason
        at = f" at model.revision {revision}" if revision else ""
        advice = "" if os.environ.get("HF_ENDPOINT") else _OTHER_SOURCES
        raise ModelError(
            f"model.name: cannot fetch {file} of {name}{at}: {cause}{advice}"
        ) from None
