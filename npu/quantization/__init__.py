"""8-bit weights: GPTQ checkpoints, and quantization at load."""
