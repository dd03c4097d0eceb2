"""Speculative decoding: guesses a sequence's next tokens, which one step of the model verifies."""
