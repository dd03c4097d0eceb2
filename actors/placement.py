"""Where the model runs: the device that the conf asks for, and each worker's card."""

from pathlib import Path

from msgspec.structs import replace

from conf.schema import Conf
from npu.spec import ModelSpec, read_spec


def model_for(conf: Conf, folder: str | Path) -> ModelSpec:
    """The model in `folder`, as the conf wants it run. Raises ModelError."""
    asked = conf.model
    return replace(
        read_spec(folder, asked.dtype, asked.processor),
        kernels=asked.kernels,
        int8_at_load=asked.quantization == "int8",
        on_self_test_failure=asked.on_self_test_failure,
    )
