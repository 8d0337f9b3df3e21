"""Solvers for a loss that is the same at every call, which converge to full precision."""

from ._minimize import minimize
from ._optimizer import LineSearchWarning, RiemannianLineSearch

__all__ = ["LineSearchWarning", "RiemannianLineSearch", "minimize"]
