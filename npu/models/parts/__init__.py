"""The parts that a layer is made of, ready to run. `npu.config.parts` declares their tensors."""
