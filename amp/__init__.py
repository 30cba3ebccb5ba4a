"""Automatic mixed precision for JAX."""
