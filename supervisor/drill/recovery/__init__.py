"""The part of the drill that measures what a fault costs the streams that are resumed."""
