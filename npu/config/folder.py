"""Which files of a folder make up the model, and why a folder is not one. Free of torch."""

from pathlib import Path

from npu.config.config_file import ModelError, convert, read_json, unreadable

# ModelSlim lists each tensor's type in this file, and leaves config.json as it was.
MODELSLIM = "quant_model_description.json"
# Every file besides the weights that decides what the model answers.
DESCRIPTIONS = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    MODELSLIM,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
)
# In transformers' order of preference. A folder that was saved twice may have several.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# ModelSlim's older releases put the type in the name.
_MODELSLIM_WEIGHTS = tuple(
    f"quant_model_{stem}.safetensors{index}"
    for stem in ("weights", "weight_w8a8", "weight_w8a8_dynamic", "weight_w8a8_mix")
    for index in ("", ".index.json")
)
# What is fetched from a hub before the weights.
SMALL_FILES = (*DESCRIPTIONS, "model.safetensors.index.json")
_SLOW_TOKENIZER = ["vocab.json", "merges.txt"]
# ModelScope keeps a file in this subfolder until it has all of it.
_MODELSCOPE_PARTIAL = "._____temp"
_PARTIAL_SUFFIXES = (".aria2", ".crdownload", ".incomplete", ".part")


def description_files(folder: Path) -> list[str]:
    # The last * makes glob list a dangling link too.
    found = (f for each in DESCRIPTIONS for f in folder.glob(f"{each}*") if f.match(each))
    names = {str(file.relative_to(folder)) for file in found}
    # The other tokenizer files are then never read, and a copy may lack them.
    if "tokenizer.json" in names:
        names -= {"merges.txt", "tokenizer.model", "vocab.json"}
    return sorted(names)


def weight_forms(folder: Path) -> tuple[str, ...]:
    """The files that may hold or list the weights, in order of preference.

    A folder of ModelSlim's may also have the index of the float model that it was made from.
    """
    return (*_MODELSLIM_WEIGHTS, *WEIGHTS) if (folder / MODELSLIM).exists() else WEIGHTS


def weight_files(folder: str | Path) -> list[str]:
    """The names of the files that transformers would load the weights from."""
    folder = Path(folder)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    forms = weight_forms(folder)
    present = (name for name in forms if (folder / name).exists())
    name = str(config.get("transformers_weights") or next(present, forms[0]))
    if not name.endswith(".index.json"):
        return [name]
    weight_map = convert(read_json(folder / name).get("weight_map"), dict[str, str], name)
    return sorted(set(weight_map.values()))


def missing_weights(folder: Path) -> list[str]:
    return [file for file in weight_files(folder) if not (folder / file).exists()]


def is_whole(folder: Path) -> bool:
    """Another program may have cached only the files that it needed.

    Where this errs, the hub is asked, and the cache still serves if that cannot be reached.
    """
    needed = ["generation_config.json", "tokenizer_config.json"]
    needed += ["tokenizer.json"] if (folder / "tokenizer.json").exists() else _SLOW_TOKENIZER
    if b'"vision_config"' in (folder / "config.json").read_bytes():
        needed += ["*processor_config.json", "chat_template.*"]
    return all(any(folder.glob(pattern)) for pattern in needed) and not missing_weights(folder)


def require_model(folder: Path, *, for_plan: bool = False) -> None:
    """Raises ModelError with the cause and the cure. A plan needs no weights."""
    if not (folder / "config.json").exists() and not (folder / "config.json").is_symlink():
        raise ModelError(f"model.name: {folder} {_instead_of_a_model(folder)}")
    weights = weight_files(folder)
    for name in (*DESCRIPTIONS, *weight_forms(folder)[1::2], *weights):
        file = folder / name
        if file.is_symlink() and not file.exists():
            raise unreadable(file, FileNotFoundError())
        if partial := _partial_download(folder, name):
            raise ModelError(
                f"the download of {file} is unfinished, as {partial.relative_to(folder)} shows; "
                "run the download again"
            )
    if (missing := missing_weights(folder)) and not for_plan:
        cure = _why_no_weights(folder, weights)
        raise ModelError(f"model.name: the folder {folder} has no {missing[0]}; {cure}")


def _partial_download(folder: Path, name: str) -> Path | None:
    """The file that shows `name` to be partly downloaded, if there is one.

    aria2 writes under the final name. Other tools' leftovers count only if `name` is missing.
    """
    marks = [folder / f"{name}{suffix}" for suffix in _PARTIAL_SUFFIXES]
    marks.append(folder / _MODELSCOPE_PARTIAL / name)
    if (folder / name).exists():
        marks = [folder / f"{name}.aria2"]
    return next((mark for mark in marks if mark.exists()), None)


def _instead_of_a_model(folder: Path) -> str:
    if folder.name.startswith("models--"):
        hub_id = folder.name.removeprefix("models--").replace("--", "/")
        snapshot = max(folder.glob("snapshots/*"), default=folder / "snapshots/COMMIT")
        return (
            "is a folder of the hub's cache, which holds every revision; "
            f"name the hub id {hub_id}, or the snapshot {snapshot}"
        )
    if (folder / "adapter_config.json").exists():
        return f"has no config.json; {_ADAPTER}"
    if any(folder.glob("*.gguf")):
        return "holds GGUF files, which Vigil does not read; use the model's safetensors release"
    if inner := sorted([*folder.glob("*/config.json"), *folder.glob("*/*/config.json")]):
        return f"has no config.json; name a folder that has one, such as {inner[-1].parent}"
    return "has no config.json; name the folder that the model was saved to, or download it again"


_ADAPTER = "it holds a LoRA adapter, so merge that into its base model (peft's merge_and_unload)"


def _why_no_weights(folder: Path, weights: list[str]) -> str:
    if any(folder.glob("adapter_model.*")):
        return _ADAPTER
    whole, index = weight_forms(folder)[:2]
    if weights == [whole] and any(folder.glob(whole.replace(".", "-*-of-*."))):
        return f"it has shards, but not the {index} that lists them, so download that too"
    return "download or copy the model again"
