"""Benchmarks, and the harness that they share with the end-to-end tests."""
