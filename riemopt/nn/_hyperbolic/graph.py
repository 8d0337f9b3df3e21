"""Convolution over a graph whose nodes are points."""

import torch
from torch import Tensor

from riemopt._support.modes import is_eager_cpu, without_autocast

from .._layer import Device
from .base import Hyperbolic
from .linear import HyperbolicLinear
from .pooling import check_weights

_INDICES = (torch.int32, torch.int64)


class HyperbolicGraphConv(HyperbolicLinear):
    """`HyperbolicLinear` at each node, and then the weighted centroid of each node's neighbours.

    This is the layer of Chami, Ying, Ré and Leskovec (2019), with the aggregation of Zhang and others (2021).
    A centroid does not depend on the total of its weights, so the adjacency needs no normalising.

    Args:
        add_self_loops: Count each node among its own neighbours, with weight 1, beside any loop that the
            graph has. Without it, a node that has no neighbours gives the origin.

    Examples:
        >>> layer = HyperbolicGraphConv(8, 2)
        >>> layer(layer.manifold.random(3, 8), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])).shape
        torch.Size([3, 2])
    """

    _tolerates_other_balls = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        add_self_loops: bool = True,
        manifold: Hyperbolic | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, manifold=manifold, device=device, dtype=dtype)
        self.add_self_loops = add_self_loops

    def _takes_heads(self) -> bool:
        return False

    def forward(self, x: Tensor, graph: Tensor, edge_weight: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """The new point of each node.

        Args:
            x: `(..., n, d)` points.
            graph: An edge index, which is `(2, E)` integers with the sources above their targets; or an
                `(n, n)` adjacency, sparse or of floats or booleans, whose row i weighs i's neighbours.
                An undirected edge must be there in both directions.
            edge_weight: `(E,)` weights for an edge index; by default 1.
        """
        points = super().forward(x)
        if x.dim() < 2:
            raise self._refuse("(..., n, d) points", x)
        if not isinstance(graph, Tensor):
            raise TypeError(f"{self._name} takes its graph as a tensor, got {type(graph).__name__}")
        terms = self._midpoint_terms(points)
        if graph.layout == torch.strided and graph.dtype in _INDICES:
            sums = self._sum_over_edges(terms, graph, edge_weight)
        elif edge_weight is None:
            sums = self._sum_over_rows(terms, graph)
        else:
            raise ValueError(f"{self._name}: edge_weight goes with an edge index; an adjacency holds its own")
        return self._result(
            self._map("midpoint", sums + terms if self.add_self_loops else sums, dtype=points.dtype)
        )

    def _sum_over_edges(self, terms: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
        nodes = terms.shape[-2]
        if edges.dim() != 2 or edges.shape[0] != 2:
            raise self._refuse("an edge index of shape (2, E), or an adjacency of floats or booleans", edges)
        if is_eager_cpu(edges) and edges.numel() and not 0 <= edges.min() <= edges.max() < nodes:
            named = f"{edges.min().item()} to {edges.max().item()}"
            raise IndexError(f"{self._name} was given {nodes} nodes, but its edges name nodes {named}")
        messages = terms.index_select(-2, edges[0])
        if weights is not None:
            if weights.shape != edges.shape[1:]:
                raise self._refuse(f"one weight for each of {edges.shape[1]} edges", weights)
            check_weights(self._name, weights)
            messages = messages * weights.unsqueeze(-1)
        return torch.zeros_like(terms).index_add(-2, edges[1], messages)

    def _sum_over_rows(self, terms: Tensor, adjacency: Tensor) -> Tensor:
        nodes, is_sparse = terms.shape[-2], adjacency.layout != torch.strided
        batches = [()] if is_sparse else [(), terms.shape[:-2]]
        if adjacency.shape not in [(*batch, nodes, nodes) for batch in batches]:
            raise self._refuse(
                f"an adjacency of shape ({nodes}, {nodes}), or an edge index of integers", adjacency
            )
        if is_sparse:
            return self._sum_over_entries(terms, adjacency.to_sparse_coo().coalesce())
        check_weights(self._name, adjacency)
        with without_autocast(terms):
            return adjacency.to(terms.dtype) @ terms

    def _sum_over_entries(self, terms: Tensor, entries: Tensor) -> Tensor:
        # A sparse product holds no message for each edge, but its gradient by the weights is n×n.
        if entries.requires_grad:
            return self._sum_over_edges(terms, entries.indices().flip(0), entries.values())
        check_weights(self._name, entries.values())
        columns = terms.movedim(-2, 0)
        with without_autocast(terms):
            sums = torch.sparse.mm(entries.to(terms.dtype), columns.flatten(1))
        return sums.reshape(columns.shape).movedim(0, -2)
