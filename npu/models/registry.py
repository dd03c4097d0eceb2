"""The model families that Vigil serves. Free of torch."""

from npu.models import llama, qwen2, qwen3, qwen3_5, qwen3_moe
from npu.models.idefics3 import config as idefics3
from npu.models.qwen2_5_vl import config as qwen2_5_vl
from npu.models.qwen3_vl import config as qwen3_vl

VisionSpec = idefics3.Idefics3VisionSpec | qwen2_5_vl.QwenVisionSpec | qwen3_vl.Qwen3VisionSpec

# By the name in config.json's `architectures`.
FAMILIES = {
    "Idefics3ForConditionalGeneration": idefics3.FAMILY,
    "LlamaForCausalLM": llama.FAMILY,
    "Qwen2ForCausalLM": qwen2.FAMILY,
    "Qwen2_5_VLForConditionalGeneration": qwen2_5_vl.FAMILY,
    "Qwen3ForCausalLM": qwen3.FAMILY,
    "Qwen3MoeForCausalLM": qwen3_moe.FAMILY,
    "Qwen3VLForConditionalGeneration": qwen3_vl.FAMILY,
    "Qwen3VLMoeForConditionalGeneration": qwen3_moe.VL_FAMILY,
    "Qwen3_5ForCausalLM": qwen3_5.TEXT_FAMILY,
    "Qwen3_5ForConditionalGeneration": qwen3_5.FAMILY,
    "Qwen3_5MoeForCausalLM": qwen3_moe.QWEN3_5_TEXT_FAMILY,
    "Qwen3_5MoeForConditionalGeneration": qwen3_moe.QWEN3_5_FAMILY,
    "SmolVLMForConditionalGeneration": idefics3.FAMILY,
}
