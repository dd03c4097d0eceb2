"""Reads a checkpoint's tensors."""
