"""A tree that spans several hosts: Ray starts an agent on each, and Vigil does the rest."""
