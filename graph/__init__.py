"""The IR, and the ops, layers and initializers that models are built from."""
