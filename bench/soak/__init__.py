"""What the long runs share: their questions, and the proof that nothing grows."""
