"""Writes small random checkpoints in the published formats."""
