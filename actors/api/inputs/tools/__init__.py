"""Tool calling: the tools on offer, their place in the prompt, and the calls in the answer."""
