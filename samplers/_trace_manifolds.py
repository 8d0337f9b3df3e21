"""A manifold as plain data, and back.

A manifold is stored as a call of its public constructor, which outlives any change to its private
fields. Only classes that riemopt or geoopt exports are ever built, so a file cannot run other code.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

import manifolds
from manifolds._geoopt import geoopt

_LIBRARIES = {"riemopt": manifolds, "geoopt": geoopt.manifolds}
_PLAIN = (bool, int, float, str, type(None))


def describe(manifold: geoopt.Manifold) -> dict[str, Any]:
    """How to rebuild `manifold`; only its name, if the description would not give the same manifold."""
    try:
        description = _constructor_call(manifold)
        if _same(rebuild(description), manifold):
            return description
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    return {"library": None, "class": type(manifold).__name__}


def rebuild(description: dict[str, Any]) -> geoopt.Manifold:
    """The manifold that `describe` described."""
    kind = getattr(_LIBRARIES.get(description["library"]), description["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, geoopt.Manifold)):
        raise ValueError(f"a {description['class']} cannot be rebuilt from a file")
    factors = [(rebuild(factor), tuple(shape)) for factor, shape in description["factors"]]
    options = {k: rebuild(v) if isinstance(v, dict) else v for k, v in description["options"].items()}
    manifold = kind(*factors, **options)
    # Copy the stored tensors too: a constructor may round a learned curvature, or change its dtype.
    for name, tensor in manifold.state_dict(keep_vars=True).items():
        if name in description["state"] and isinstance(tensor, torch.Tensor):
            tensor.data = description["state"][name].clone()
    return manifold


def _constructor_call(manifold: geoopt.Manifold) -> dict[str, Any]:
    kind = type(manifold)
    library = next((k for k, v in _LIBRARIES.items() if getattr(v, kind.__name__, None) is kind), None)
    factors, options = [], {}
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and hasattr(manifold, "manifolds"):
            pairs = zip(manifold.manifolds, manifold.shapes, strict=True)
            factors = [[_constructor_call(factor), list(shape)] for factor, shape in pairs]
        elif name == "learnable":
            options[name] = any(p.requires_grad for p in manifold.parameters(recurse=False))
        elif name == "manifold" and hasattr(manifold, "base"):
            options[name] = _constructor_call(manifold.base)
        elif hasattr(manifold, name):
            options[name] = _plain(getattr(manifold, name))
    state = {k: v.cpu() for k, v in manifold.state_dict().items() if isinstance(v, torch.Tensor)}
    return {
        "library": library,
        "class": kind.__name__,
        "factors": factors,
        "options": options,
        "state": state,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item()
    if not isinstance(value, _PLAIN):
        raise TypeError(f"cannot store a {type(value).__name__}")
    return value


def _same(first: geoopt.Manifold, second: geoopt.Manifold) -> bool:
    def outline(manifold: geoopt.Manifold) -> tuple[list[tuple[type, Any]], list[str]]:
        return [(type(m), getattr(m, "ndim", None)) for m in manifold.modules()], list(manifold.state_dict())

    return outline(first) == outline(second)
