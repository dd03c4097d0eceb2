"""Vigil's own costs at the shapes of the 7B and the 72B, over a stand-in card. All is simulated."""
