"""Qwen3-VL, whose tower and processor Qwen3.5 shares. Its config loads without torch."""
