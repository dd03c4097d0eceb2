"""Tensor parallel: rank 0 leads, and the other ranks follow."""
