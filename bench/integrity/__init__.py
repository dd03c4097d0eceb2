"""What the integrity checks find, and what they cost."""
