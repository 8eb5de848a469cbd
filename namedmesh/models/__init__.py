"""Gin-configured models."""

from namedmesh.models.transformer import Transformer

__all__ = ["Transformer"]
