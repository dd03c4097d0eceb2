"""Turns hidden states into sampled tokens and log probabilities."""
