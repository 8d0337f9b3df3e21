"""`manifolds` and `samplers` are common folder names, and a user's own would be imported in place of ours."""

import importlib.util
import sys
from pathlib import Path


def check_not_shadowed(*packages: str) -> None:
    for package in packages:
        ours = Path(__file__).resolve().parent.parent / package
        loaded = sys.modules.get(package)
        spec = importlib.util.find_spec(package) if loaded is None else loaded.__spec__
        if spec is None:
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or ["."]))).resolve()
        if found.parent != ours:
            culprit = found.parent if found.name == "__init__.py" else found
            raise ImportError(
                f"riemopt needs its own package '{package}', but {culprit} has that name and comes first "
                "on sys.path; rename it, or move it inside a package of yours"
            )
