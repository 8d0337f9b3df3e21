"""The arguments that decide what the trainer learns, as the plain values that a model file stores."""

from typing import Any

from riemopt._support.checks import check_count, check_number

from ._graph.edges import Edges
from ._graph.shape import is_mostly_cycles
from ._output.model_file import Snapshot

Settings = dict[str, Any]

DEFAULT_NEGATIVES = 50

# Far beyond any use. A slip of the keyboard would otherwise exhaust the memory.
_MOST_DIMENSIONS = 65_536
_MOST_NEGATIVES = 1_000_000


def checked_settings(params: dict[str, Any]) -> Settings:
    settings: Settings = {}
    for name, least in {"dim": 2, "epochs": 1, "negatives": 1, "max_edges": 1, "seed": 0}.items():
        left_open = params[name] is None and name in ("epochs", "seed")
        settings[name] = None if left_open else check_count(name, params[name], least)
    for name, most in {"dim": _MOST_DIMENSIONS, "negatives": _MOST_NEGATIVES}.items():
        if settings[name] > most:
            raise ValueError(f"{name} must be at most {most:,}, got {settings[name]:,}")
    for name in ("closure", "undirected"):
        left_open = params[name] is None and name == "closure"
        if params[name] not in (True, False) and not left_open:
            raise TypeError(f"{name} must be True or False, got {params[name]!r}")
        settings[name] = None if left_open else bool(params[name])
    settings["lr"] = None if params["lr"] is None else _bounded("lr", params["lr"], most=1000)
    # Beyond 20, exp(−sharpness · distance) underflows across the ball.
    sharpness = params["sharpness"]
    settings["sharpness"] = None if sharpness is None else _bounded("sharpness", sharpness, most=20)
    return settings


def _bounded(name: str, value: Any, most: float) -> float:
    check_number(name, value, lambda number: 0 < number <= most, f"positive and at most {most}")
    return float(value)


def with_closure(settings: Settings, edges: Edges) -> Settings:
    """By default a hierarchy is closed, unless that would bring back edges that were held out."""
    if settings["closure"] is not None:
        return settings
    as_given = settings["undirected"] or edges.is_split or is_mostly_cycles(edges.matrix)
    return settings | {"closure": not as_given}


def full_graph(edges: Edges, settings: Settings) -> Edges:
    """The edges to train on, or to score."""
    edges = edges.closure(settings["max_edges"]) if settings["closure"] else edges
    return edges.undirected() if settings["undirected"] else edges


def resumed_settings(settings: Settings, edges: Edges, saved: Snapshot) -> Settings:
    if saved.distances:
        raise ValueError("cannot resume: that model was fitted to distances")
    if edges.names != saved.edges.names or (edges.matrix != saved.edges.matrix).nnz:
        raise ValueError("cannot resume: the checkpoint was trained on other edges")
    settings = settings | {
        name: saved.settings[name] for name in ("closure", "epochs", "seed", "lr") if settings[name] is None
    }
    for name, value in settings.items():
        if name not in ("epochs", "max_edges") and value != saved.settings[name]:
            raise ValueError(f"cannot resume with {name}={value}: the checkpoint has {saved.settings[name]}")
    if (settings["epochs"] or saved.epochs) < len(saved.losses):
        raise ValueError(f"cannot resume to {settings['epochs']} epochs: {len(saved.losses)} are done")
    return settings | {"epochs": settings["epochs"] or saved.epochs}
