"""Runs a model: one step of the language model, or one image through the vision tower."""
