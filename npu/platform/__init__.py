"""The host and its cards: what they are, and what they allow."""
