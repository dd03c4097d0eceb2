"""Idefics3 and SmolVLM. Its config and tiling load without torch."""
