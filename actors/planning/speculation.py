"""Adds to a model what the conf speculates with: a draft model, or the model's own MTP head."""

from pathlib import Path

from msgspec.structs import replace

from conf.schema import SpeculationConf
from npu.config import hub
from npu.config.identity import read_descriptions
from npu.config.spec import ModelError, ModelSpec, read_spec
from npu.config.tokenizer_files import SavedTokenizer


def with_speculation(model: ModelSpec, conf: SpeculationConf, *, for_plan: bool) -> ModelSpec:
    """Raises ModelError if the method does not suit the model."""
    method = conf.on(model.device).method
    if method == "mtp":
        return _with_mtp_head(model)
    if method != "draft":
        return model
    try:
        return replace(model, draft=_read_draft(model, conf, for_plan))
    except ModelError as error:
        cause = str(error).removeprefix("model.name: ")
        cause = cause.replace("model.revision", "speculation.revision")
        raise ModelError(f"speculation.model: {cause}") from None


def _with_mtp_head(model: ModelSpec) -> ModelSpec:
    if (read := model.family.mtp_layer) is None:
        raise ModelError(
            f'speculation.method is "mtp", but {model.architecture} has no head for multi-token '
            'prediction; use "ngram", or "draft" with speculation.model'
        )
    return replace(model, text=replace(model.text, mtp=read(model.text)))


def _read_draft(model: ModelSpec, conf: SpeculationConf, for_plan: bool) -> ModelSpec:
    assert conf.model is not None
    folder = hub.locate(conf.model, conf.revision, for_plan=for_plan)
    descriptions = read_descriptions(folder)
    draft = read_spec(folder, model.dtype)
    if draft.state_bytes:
        raise ModelError(
            f"{conf.model} has a recurrent state, which cannot be cut back after a wrong guess; "
            'for Qwen3.5, set speculation.method = "mtp" instead'
        )
    if difference := _vocabulary_difference(Path(model.folder), folder):
        raise ModelError(
            f"{conf.model} does not have the model's vocabulary: {difference}; "
            'name a smaller model of the same family, or set speculation.method = "ngram"'
        )
    return replace(
        draft,
        descriptions=descriptions,
        device=model.device,
        card_bytes=model.card_bytes,
        kernels=model.kernels,
        on_self_test_failure=model.on_self_test_failure,
        # On the CPU a draft's step takes as long as reading its weights. On a card, launches do.
        quantize_at_load="int8" if model.device == "cpu" and not draft.quantization else None,
    )


def _vocabulary_difference(model: Path, draft: Path) -> str | None:
    """Added tokens may differ, since a wrong guess at one costs only that guess."""
    files = SavedTokenizer(model), SavedTokenizer(draft)
    if not files[0].exists():
        return None  # a plan may be made from the config files alone
    if not files[1].exists():
        return "it has no tokenizer files to show that"
    ours, theirs = ({id: text for text, id in each.vocabulary().items()} for each in files)
    added = {id for each in files for id in each.added_tokens()}
    for id in sorted((ours.keys() | theirs.keys()) - added):
        if (own := ours.get(id)) != (other := theirs.get(id)):
            here, there = ("missing" if each is None else repr(each) for each in (own, other))
            return f"token {id} is {here} in the model and {there} in the draft"
    return None
