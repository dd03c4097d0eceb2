"""One file for each model family: how its config files read, and where its weights are.

Free of torch. What runs is in `npu.models`.
"""

from npu.families import idefics3, llama, qwen2, qwen2_5_vl, qwen3

VisionSpec = idefics3.Idefics3VisionSpec | qwen2_5_vl.QwenVisionSpec

# By the name in config.json's `architectures`.
FAMILIES = {
    "Idefics3ForConditionalGeneration": idefics3.FAMILY,
    "LlamaForCausalLM": llama.FAMILY,
    "Qwen2ForCausalLM": qwen2.FAMILY,
    "Qwen2_5_VLForConditionalGeneration": qwen2_5_vl.FAMILY,
    "Qwen3ForCausalLM": qwen3.FAMILY,
}
