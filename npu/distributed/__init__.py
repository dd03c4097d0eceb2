"""Tensor parallel: shards, process groups and collectives."""
