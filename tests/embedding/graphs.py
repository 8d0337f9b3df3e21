"""Small graphs, and a brute-force distance, for the embedding tests."""

import numpy as np

ANIMALS = [
    ("mammal", "animal"),
    ("bird", "animal"),
    ("dog", "mammal"),
    ("sea lion", "mammal"),
    ("Grönlandwal", "mammal"),
    ("猫", "mammal"),
    ("NA", "bird"),
    ("null", "bird"),
    ("007", "dog"),
    ("7", "dog"),
    ("owl, barn", "bird"),
    ("=1+1", "dog"),
    ("<b>pup</b>", "dog"),
]


def tree(size, branching=3):
    return [(child, (child - 1) // branching) for child in range(1, size)]


def hierarchy(size, second_parents=0):
    """Each node hangs from a random earlier one, and some from two."""
    generator = np.random.default_rng(0)
    children = [*range(1, size), *generator.integers(2, size, second_parents).tolist()]
    return [(child, int(generator.integers(child))) for child in children]


def pairs(edges):
    return {(child, parent) for child, parent, _ in edges}


def distances(points):
    margins = 1 - np.square(points).sum(1)
    gaps = np.square(points[:, None] - points).sum(-1)
    return np.arccosh(1 + 2 * gaps / np.outer(margins, margins))
