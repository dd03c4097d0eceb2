"""The API port: connections, keys, routes and delivery."""
