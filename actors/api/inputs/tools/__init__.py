"""Tool calling: the tools on offer, and their place in the prompt."""
