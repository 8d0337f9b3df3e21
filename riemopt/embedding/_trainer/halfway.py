"""The trainer's geometry: distances between nodes, and steps on their halfway points.

The trainer keeps each node's *halfway point* y, the middle of the geodesic from the origin to its
embedding x = y ⊕ y = s·y, where s = 2 / (1 + |y|²). The loss measures distances between the x, and
the update is Riemannian SGD on the y. At distance r from the origin, a node's descendants fill a cone
of angle about e^(−r/2). A unit step of y turns the node by about that angle, where a unit step of x
would turn it by e^(−r), and so freeze whatever lies deep in the hierarchy.

Below, u is a child, v another node and e = y_v − y_u. Every gradient and step is a combination of y_u
and y_v, so the formulas need only `child2` = |y_u|², `other2` = |y_v|² and `gap2` = |e|².
"""

import math

import numpy as np

from riemopt._compiler import ops
from riemopt._compiler.autodiff import slopes
from riemopt._compiler.ops import Value
from riemopt.manifolds._formulas.ball import margin

# No node goes farther than 15 from the origin, so that it is inside the ball in float32 as well.
LIMIT = math.tanh(15 / 4)
# The kernel believes a |y|² up to this, since rounding leaves rows past the limit that must be drawn back.
MOST_NORM2 = math.tanh(17 / 4) ** 2
LONGEST_STEP = 0.5


def doubled(halfway: np.ndarray) -> np.ndarray:
    return halfway * (2 / (1 + np.square(halfway).sum(1, keepdims=True)))


def halved(points: np.ndarray) -> np.ndarray:
    return points / (1 + np.sqrt(1 - np.square(points).sum(1, keepdims=True)))


def remoteness(other2: Value, gap2: Value, child2: Value) -> tuple[Value]:
    """sinh²(dist(x_u, x_v) / 2), which is |x_v − x_u|² over the product of their margins."""
    wide2 = gap2 * (1 + child2) * (1 + other2) - (other2 - child2) ** 2
    return (4 * ops.at_least(wide2, 0.0) * (1 / ((1 - child2) * (1 - other2)) ** 2),)


def _distance(other2: Value, gap2: Value, child2: Value) -> Value:
    return 2 * ops.asinh(ops.root(*remoteness(other2, gap2, child2)))


def nearness(other2: Value, gap2: Value, child2: Value, sharpness: Value) -> tuple[Value]:
    return (ops.exp(-sharpness * _distance(other2, gap2, child2)),)


def descend(norm2: Value, along: Value, square: Value, rate: Value) -> tuple[Value, Value]:
    """The p and q for which p·y + q·g ends a step against the gradient g, given |y|², ⟨y, g⟩ and |g|²."""
    a = margin(norm2, 1.0)
    length = 0.5 * rate * a * ops.sqrt(square)
    clip = ops.shrink(length, LONGEST_STEP)
    half_length2 = (0.5 * clip * length) ** 2
    tanhc = ops.short_tanhc(half_length2)
    tanh2 = tanhc * tanhc * half_length2
    # The ball's expmap, with its w written as a multiple of g.
    w = -0.25 * tanhc * clip * rate * a
    scale = a / (a * (1 - tanh2) + norm2 + w * (2 * along + w * square))
    p, q = 1 + scale * tanh2, scale * w
    inside = ops.shrink(ops.sqrt(abs(p * p * norm2 + q * (2 * p * along + q * square))), LIMIT)
    return inside * p, inside * q


def pair_step(other2: Value, gap2: Value, pull: Value, rate: Value, child2: Value) -> tuple[Value, ...]:
    """What a loss of `pull` times their distance does to a pair.

    Returns p, q, r and t: y_v steps to p·y_v + q·e, and the gradient of y_u is r·e + t·y_u.
    """
    # The gradient of y_v is across·e + radial_v·y_v, and each square brings a factor of 2.
    loss = pull * _distance(other2, gap2, child2)
    radial_v, across, radial_u = slopes(2 * loss, [other2, gap2, child2])
    outward = 0.5 * (other2 - child2 + gap2)
    along = radial_v * other2 + across * outward
    square = abs(radial_v * along + across * (radial_v * outward + across * gap2))
    p, q = descend(other2, along, square, rate)
    return p + q * radial_v, q * across, -across, radial_u
