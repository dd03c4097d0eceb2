"""The model families, and the layers that they share. Layers call `npu.backends.base`."""
