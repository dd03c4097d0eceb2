"""Qwen2.5-VL. Its config and bounds load without torch."""
