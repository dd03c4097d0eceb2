"""Structured output: what a request demands of its answer, compiled in processes of its own."""
