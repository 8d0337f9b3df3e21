"""Markov chain Monte Carlo on manifolds."""

from ._modules import predict
from ._sample import sample
from ._sampler import Sampler
from .minibatch import MinibatchSampler
from .rhmc import RHMC
from .rsgld import RSGLD
from .schedules import cyclical_schedule, polynomial_schedule
from .sghmc import SGHMC, SGRHMC
from .trace import SamplingWarning, Trace

__all__ = [
    "RHMC",
    "RSGLD",
    "SGHMC",
    "SGRHMC",
    "MinibatchSampler",
    "Sampler",
    "SamplingWarning",
    "Trace",
    "cyclical_schedule",
    "polynomial_schedule",
    "predict",
    "sample",
]
