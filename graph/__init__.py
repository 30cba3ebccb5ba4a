"""The IR, and the ops, layers and initializers that models are built from."""

from . import init, layers, ops
from ._builder import GraphBuilder
from ._import import record
from ._ir import Graph
from ._lower import lower
from ._verify import verify

__all__ = ["Graph", "GraphBuilder", "init", "layers", "lower", "ops", "record", "verify"]
