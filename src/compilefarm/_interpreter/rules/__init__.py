"""The rules, in a file for each family. Importing this fills the table."""

from . import control, elementwise, indexing, linalg, moves, products, random, reductions, special, windows

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "linalg",
    "moves",
    "products",
    "random",
    "reductions",
    "special",
    "windows",
]
