"""Riemannian optimisation and MCMC sampling for PyTorch. Every public name is here."""

# ruff: noqa: E402, F403
from ._shadowing import check_not_shadowed as _check_not_shadowed

_check_not_shadowed("manifolds", "samplers")

import sys as _sys

import manifolds
import samplers
from manifolds import *
from manifolds import distributions
from manifolds.distributions import *
from samplers import *

from . import embedding, nn, optim, solvers
from .embedding import *
from .nn import *
from .optim import *
from .solvers import *

__version__ = "0.1.0"

__all__ = ["distributions", "embedding", "manifolds", "nn", "optim", "samplers", "solvers"]
__all__ += manifolds.__all__
__all__ += distributions.__all__
__all__ += samplers.__all__
__all__ += embedding.__all__
__all__ += nn.__all__
__all__ += optim.__all__
__all__ += solvers.__all__
__all__ = sorted(set(__all__))

# As in geoopt, `from riemopt.samplers import RHMC` works.
_sys.modules.update(
    {
        f"{__name__}.manifolds": manifolds,
        f"{__name__}.samplers": samplers,
        f"{__name__}.distributions": distributions,
    }
)
