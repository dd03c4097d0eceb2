"""Runs an admitted request through the stages, from its body to its last token."""
