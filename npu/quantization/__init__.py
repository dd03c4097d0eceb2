"""Quantized weights: the formats of checkpoints, and quantization at load."""
