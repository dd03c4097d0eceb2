"""Launches, observes and kills the processes of one host."""
