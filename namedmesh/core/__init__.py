"""Dimensions, tensors, the named graph, variables and the reverse pass."""
