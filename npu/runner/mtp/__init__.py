"""Runs the head for multi-token prediction, beside the steps of its model."""
