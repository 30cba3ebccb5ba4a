"""Attention: the plain formula, and the kernels that never store its scores."""
