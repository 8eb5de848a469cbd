"""Gin-configured data, optimizers and the training loop."""
