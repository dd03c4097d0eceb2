"""Structured output: the token masks that a grammar allows."""
