"""Text to tokens and back, exactly as transformers does it, and without loading torch."""
