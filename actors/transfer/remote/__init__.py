"""Moves tensors between hosts through an outside store."""
