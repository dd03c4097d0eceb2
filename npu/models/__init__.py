"""One file for each model family, written against `npu.backends.base`."""
