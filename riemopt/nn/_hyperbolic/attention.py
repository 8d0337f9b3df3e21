"""Attention between points."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from riemopt._support.checks import check_count, check_number
from riemopt._support.devices import wide_dtype
from riemopt._support.modes import without_autocast

from .._layer import Device
from .base import Hyperbolic, HyperbolicLayer, full


class HyperbolicMultiheadAttention(HyperbolicLayer):
    """`torch.nn.MultiheadAttention` for points, with its arguments, masks and pair of results.

    Each head is a hyperboloid of its own. Its scores are Minkowski products and its results are centroids
    (Chen and others, 2022). Both are linear in the hyperboloid's coordinates, so with `need_weights=False`
    the work is one call of `scaled_dot_product_attention`. The projections act on flat coordinates.
    A query that may see no key gets no weights, rather than NaN.

    Args:
        embed_dim: The dimension of the space. On Lorentz, a point has one coordinate more.
        score: `"product"` is ⟨q − o, k − o⟩ with o the origin, which in flat space is the usual dot product.
            `"distance"` is the paper's: minus half the squared Lorentzian distance.
        attention_dtype: That of the scores and sums; by default float64, since far from the origin they
            cancel. A GPU's fused attention needs float32, which serves heads within about 5 of the origin.

    Examples:
        >>> layer = HyperbolicMultiheadAttention(8, 2, batch_first=True, manifold=riemopt.Lorentz())
        >>> x = layer.manifold.random(4, 10, 9)
        >>> layer(x, x, x, need_weights=False, is_causal=True)[0].shape
        torch.Size([4, 10, 9])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        manifold: Hyperbolic | None = None,
        score: Literal["product", "distance"] = "product",
        attention_dtype: torch.dtype | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(manifold)
        self.embed_dim, self.num_heads = (
            check_count("embed_dim", embed_dim),
            check_count("num_heads", num_heads),
        )
        self.kdim = embed_dim if kdim is None else check_count("kdim", kdim)
        self.vdim = embed_dim if vdim is None else check_count("vdim", vdim)
        check_number("dropout", dropout, lambda number: 0 <= number <= 1, "between 0 and 1")
        if embed_dim % num_heads:
            raise ValueError(f"{self._name}: embed_dim {embed_dim} does not divide into {num_heads} heads")
        if score not in ("product", "distance"):
            raise ValueError(f"{self._name}: score must be 'product' or 'distance', got {score!r}")
        if attention_dtype not in (None, torch.float32, torch.float64):
            raise ValueError(
                f"{self._name}: attention_dtype must be float32 or float64, got {attention_dtype}"
            )
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self.score, self.attention_dtype = score, attention_dtype
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            torch.nn.Linear(features, embed_dim, bias, device=device, dtype=dtype)
            for features in (embed_dim, self.kdim, self.vdim, embed_dim)
        )
        like = self.out_proj.weight
        self.bias_k = torch.nn.Parameter(like.new_empty(1, 1, embed_dim)) if add_bias_kv else None
        self.bias_v = torch.nn.Parameter(like.new_empty(1, 1, embed_dim)) if add_bias_kv else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw projections that keep distances from the origin about the same, and zero every bias."""
        for name, parameter in self.named_parameters():
            if name.endswith("proj.weight"):
                torch.nn.init.normal_(parameter, std=1 / math.sqrt(max(parameter.shape)))
            elif "bias" in name:
                torch.nn.init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The new points, and the weights if they are needed. `is_causal` needs no mask beside it."""
        q = self._flat(query, self.embed_dim)
        k = q if key is query and self.kdim == self.embed_dim else self._flat(key, self.kdim)
        v = k if value is key and self.vdim == self.kdim else self._flat(value, self.vdim)
        if (
            not query.dim() == key.dim() == value.dim()
            or k.shape[:2] != v.shape[:2]
            or q.shape[0] != k.shape[0]
        ):
            shapes = ", ".join([str(tuple(x.shape)) for x in (query, key, value)])
            raise ValueError(f"{self._name}: query, key and value differ in batch or length: {shapes}")
        is_batched, extra = query.dim() == 3, (self.bias_k is not None) + self.add_zero_attn
        is_only_causal = is_causal and attn_mask is None and key_padding_mask is None
        is_only_causal = is_only_causal and not (need_weights or extra)
        mask = (
            None if is_only_causal else self._mask(q, k, key_padding_mask, attn_mask, is_causal, is_batched)
        )
        if mask is not None and extra:
            mask = functional.pad(mask, (0, extra))
        with without_autocast(query):
            kind = self.attention_dtype or wide_dtype(q)
            queries = self._split(_project(self.q_proj, q))
            queries = self._map("query", queries, float(self.score == "distance"), dtype=kind)
            keys = self._map(
                "key", self._split(self._extend(_project(self.k_proj, k), self.bias_k)), dtype=kind
            )
            values = self._split(self._extend(_project(self.v_proj, v), self.bias_v))
            values = self._map("key", values, dtype=kind)
            sums, weights = self._attend(queries, keys, values, mask, is_only_causal, need_weights)
            joined = self._map("attended", sums.transpose(1, 2), dtype=q.dtype).flatten(2)
            points = self._map("from_flat", _project(self.out_proj, joined))
        if weights is not None:
            weights = (weights.mean(1) if average_attn_weights else weights).to(q.dtype)
            weights = weights if is_batched else weights[0]
        if not is_batched:
            return self._result(points[0]), weights
        return self._result(points if self.batch_first else points.transpose(0, 1)), weights

    def _flat(self, x: Tensor, features: int) -> Tensor:
        """Flat coordinates, of shape `(N, L, features)`."""
        self._check_rank(x, "NLE" if self.batch_first else "LNE", "LE")
        v = self._map("to_flat", full(self._points(x, features), self.out_proj.weight))
        return v.unsqueeze(0) if x.dim() == 2 else v if self.batch_first else v.transpose(0, 1)

    def _split(self, v: Tensor) -> Tensor:
        return v.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _extend(self, v: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, followed by the learned one and the origin where those were asked for."""
        if learned is not None:
            v = torch.cat([v, learned.expand(v.shape[0], -1, -1)], 1)
        return functional.pad(v, (0, 0, 0, 1)) if self.add_zero_attn else v

    def _mask(
        self,
        q: Tensor,
        k: Tensor,
        padding: Tensor | None,
        pairs: Tensor | None,
        is_causal: bool,
        is_batched: bool,
    ) -> Tensor | None:
        """What to add to the `(N, heads, L, S)` scores."""
        batch, queries, keys, mask = q.shape[0], q.shape[1], k.shape[1], None
        if pairs is None and is_causal:
            pairs = q.new_ones(queries, keys, dtype=torch.bool).triu(1)
        if pairs is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            if pairs.shape != shapes[pairs.dim() != 2]:
                raise self._refuse(f"an attn_mask of shape {shapes[0]} or {shapes[1]}", pairs)
            mask = self._additive(pairs, q)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, self.num_heads))
        if padding is not None:
            shape = (batch, keys) if is_batched else (keys,)
            if padding.shape != shape:
                raise self._refuse(f"a key_padding_mask of shape {shape}", padding)
            padding = self._additive(padding, q).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def _additive(self, mask: Tensor, like: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
        if not mask.is_floating_point():
            raise TypeError(f"{self._name}: a mask holds booleans (true to hide) or floats, got {mask.dtype}")
        return mask

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        scale, dropout = math.sqrt(self.num_heads / self.embed_dim), self.dropout if self.training else 0.0
        mask = None if mask is None else mask.to(q.dtype)
        if not need_weights:
            return functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal, scale=scale
            ), None
        scores = (scale * q) @ k.mT
        if mask is None:
            weights = scores.softmax(-1)
        else:
            is_blind = mask.isneginf().all(-1, keepdim=True)
            weights = (scores + mask.masked_fill(is_blind, 0)).softmax(-1).masked_fill(is_blind, 0)
        weights = functional.dropout(weights, dropout)
        return weights @ v, weights

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, score={self.score!r}"


def _project(linear: torch.nn.Linear, v: Tensor) -> Tensor:
    """Through the module itself, so that hooks and adapters on it take effect."""
    return linear(v.to(linear.weight.dtype)).to(v.dtype)
