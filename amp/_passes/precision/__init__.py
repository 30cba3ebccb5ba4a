"""Which dtype each op computes in, decided on the user's own ops, and the casts that follow from it."""
