"""A request in terms that all dialects share, and how it becomes tokens, images and a grammar."""
