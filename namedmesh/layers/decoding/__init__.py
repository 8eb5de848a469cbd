"""Generating tokens, as one loop on the mesh."""
