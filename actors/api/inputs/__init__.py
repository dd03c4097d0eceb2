"""Turns a parsed request into tokens, images and a grammar."""
