"""Turns a command line into a conf."""
