"""A thinking block's signature, which clients send back unread. It proves nothing here.

Reasoning that a client does not want to see travels in it, so the model has that in its next turn.
"""

import base64

# Clients send a thinking block back only if it has a signature.
UNSIGNED = "unsigned"
_CARRIES = "reasoning:"


def carrying(reasoning: str) -> str:
    return _CARRIES + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Empty for any other signature, such as Anthropic's own."""
    if not signature.startswith(_CARRIES):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES)).decode()
    except ValueError:
        return ""
