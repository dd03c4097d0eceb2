"""The outside stores. Each is one module, named as in `transfer.backend`, with a `Client`."""
