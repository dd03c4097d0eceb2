"""The actors that serve a model, and the protocol between them."""
