"""Every setting of the server: the typed schema, its loader, and the files that ship."""
