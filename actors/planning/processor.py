"""Whether a conf's [model.processor] carries over to a model that the command line names."""

from collections.abc import Mapping
from typing import Any

from conf.schema import ModelConf
from npu.config.spec import ModelError, read_spec
from npu.models.family import VisionHalf
from npu.models.registry import FAMILIES
from npu.multimodal.options import OptionError


def why_unusable(model: ModelConf) -> str | None:
    """Why the processor options do not suit the model. None if they do.

    Also None if they suit no other kind of model either: the start then refuses the mistake. Only
    the options are examined, since the model that the conf file names may be on an unreachable hub.
    That works because no two families accept the same bound on an image's size.
    """
    # A slow import, which must wait until the command has its signal handlers.
    from npu.config.hub import locate

    try:
        folder = locate(model.name, model.revision, for_plan=True)
        own = read_spec(folder).family.vision
    except ModelError:
        return None  # The start refuses this model, and says why.
    try:
        read_spec(folder, processor=model.processor)
    except ModelError as error:
        others = (each.vision for each in FAMILIES.values() if each.vision is not own)
        if own is None or any(other and _suits(other, model.processor) for other in others):
            return str(error)
    return None


def _suits(vision: VisionHalf, options: Mapping[str, Any]) -> bool:
    try:
        vision.check_options(options)
    except OptionError:
        return False
    return True
