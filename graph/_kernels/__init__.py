"""Faster ways to compute: arrays in, arrays out. Nothing here knows the IR."""
