"""Finds a model's files: in a folder, in the hub's cache, or on the hub. Free of torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars
from tqdm import tqdm

from npu.config.spec import ModelError, weight_files

_SMALL_FILES = [
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def locate(name: str, *, for_plan: bool = False) -> Path:
    """The folder of the model's config and tokenizer files, which are fetched if need be.

    A model that is cached whole needs no network. Raises ModelError, also for a local folder that
    lacks weights, unless it is only `for_plan`.
    """
    if (folder := Path(name).expanduser()).is_dir():
        if not for_plan and (missing := missing_weights(folder)):
            raise ModelError(f"model.name: the folder {name} has no {missing[0]}")
        return folder
    if name.startswith(("/", ".", "~")) or folder.exists():
        raise ModelError(f"model.name: there is no folder {name}")
    with _explained(name):
        config = try_to_load_from_cache(name, "config.json")
        cached = Path(config).parent if isinstance(config, str) else None
        if cached is not None and _is_whole(cached):
            return cached
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=_SMALL_FILES))


def missing_weights(folder: Path) -> list[str]:
    return [file for file in weight_files(folder) if not (folder / file).exists()]


def fetch_weights(name: str, folder: Path, progress: Callable[[], None]) -> None:
    """Blocks until they are in `folder`, as `locate` gave it. Raises ModelError."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["mininterval"] = 0.1 if sys.stderr.isatty() else 5  # a log keeps every redraw
            options["disable"] = are_progress_bars_disabled()
            super().__init__(*args, **options)

        def update(self, n: float = 1) -> bool | None:
            progress()
            return super().update(n)

    for file in missing_weights(folder):
        with _explained(name, file):
            # The folder is named after its commit, so the weights match the config in it.
            hf_hub_download(name, file, revision=folder.name, tqdm_class=Bar)


def _is_whole(folder: Path) -> bool:
    """Another program may have cached only the files that it needed.

    Where this errs, the hub is asked, and the cache still serves if that cannot be reached.
    """
    needed = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    if b'"vision_config"' in (folder / "config.json").read_bytes():
        needed += ["*processor_config.json", "chat_template.*"]
    return all(any(folder.glob(pattern)) for pattern in needed) and not missing_weights(folder)


@contextmanager
def _explained(name: str, file: str = "the config files") -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError:
        raise ModelError(f"model.name: {name!r} is neither a folder nor a hub id") from None
    except errors.GatedRepoError:
        raise ModelError(
            f"model.name: {name} is gated; accept its terms and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model (a private one needs HF_TOKEN)"
        raise ModelError(f"model.name: {name} is not a folder, and {cause}") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"model.name: cannot fetch {file} of {name}: {cause}") from None
