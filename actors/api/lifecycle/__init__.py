"""The state of a request: its admission, its attempts and its timeline."""
