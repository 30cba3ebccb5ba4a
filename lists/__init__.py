"""The op lists, each family with its reason, and the policy that edits them."""

from ._lists import FAMILIES, Family, family_of
from ._policy import Policy

__all__ = ["FAMILIES", "Family", "Policy", "family_of"]
