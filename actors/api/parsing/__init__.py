"""Reads the JSON of any dialect within limits, and names the field that is wrong."""
