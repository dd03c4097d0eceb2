"""Whether a conf's [model.processor] carries over to a model that the command line names."""

from conf.schema import ModelConf
from npu.config.spec import ModelError, read_spec


def why_unusable(model: ModelConf) -> str | None:
    """None if the options suit the model, as they do wherever only its path has changed.

    The options decide, since the model that the file names may be on a hub that this host cannot
    reach. No two families accept the same bound on an image's size.
    """
    # A slow import, which must wait until the command has its signal handlers.
    from npu.config.hub import locate

    try:
        folder = locate(model.name, model.revision, for_plan=True)
        read_spec(folder)
    except ModelError:
        return None  # The start refuses this model, and says why.
    try:
        read_spec(folder, processor=model.processor)
    except ModelError as error:
        return str(error)
    return None
