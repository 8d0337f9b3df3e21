"""How sure is a hyperbolic embedding of each mammal's place? Minibatch SGHMC on WordNet's mammals.

    python examples/mammals_uncertainty.py [--quick] [--output DIR]

An example is one of the 6,542 (animal, ancestor) pairs, with ten other nodes as decoys. The model picks
the ancestor among them with probability proportional to exp(−distance). The chains start at a trained
embedding and explore the mode around it; other arrangements of the branches are modes they do not visit.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import riemopt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="a short run, which only shows that it works")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

edges = riemopt.wordnet_mammals()
trained = riemopt.PoincareEmbedding(dim=2, epochs=30 if options.quick else None, seed=0).fit(edges)
row = {name.split(".")[0]: i for i, name in enumerate(trained.names_) if name.endswith(".n.01")}
is_ancestor = torch.tensor(edges.matrix.toarray() > 0)
pairs = is_ancestor.nonzero()
unrelated = ~is_ancestor & ~torch.eye(len(is_ancestor), dtype=torch.bool)
decoys = torch.multinomial(unrelated[pairs[:, 0]].float(), 10)

ball = riemopt.PoincareBall()


def log_likelihood(p, example):
    animal, candidates = p["points"][0], p["points"][1:]
    return (-ball.dist(animal, candidates)).log_softmax(0)[0]


sampler = riemopt.MinibatchSampler(
    log_likelihood,
    priors={"points": riemopt.WrappedNormal(torch.zeros(2), 4.0, ball)},
    init={"points": riemopt.ManifoldParameter(torch.tensor(trained.vectors_), manifold=ball)},
    data={"nodes": torch.cat([pairs, decoys], 1)},
    rows={"points": "nodes"},
    batch_size=1024,
    chains=2,
)
trace = sampler.sample(warmup=3 if options.quick else 100, draws=8 if options.quick else 500, check=False)

# Turning the whole disk changes nothing in the model, so judge distances and not coordinates.
shown = ["mammal", "carnivore", "dog", "ungulate", "horse", "rodent", "monkey", "aardvark"]
distances = ball.dist(trace.draws["points"], trace.draws["points"][:, :, [row["mammal"]]])
depths = riemopt.Trace({name: distances[:, :, row[name]] for name in shown[1:]}, trace.log_probs)
print("Distance from 'mammal':", depths.summary().round(2), *depths.problems(), sep="\n")

figure, (disk, spread) = plt.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
trace.plot_disk("points", labels={row[name]: name for name in shown}, ax=disk)
disk.set_title("Posterior draws of eight nodes")
others = torch.arange(len(is_ancestor)) != row["mammal"]
spread.semilogx((1 + is_ancestor.sum(0))[others], distances.std((0, 1))[others], ".", alpha=0.4)
spread.set(xlabel="nodes in the subtree", ylabel="posterior sd of the distance from 'mammal'", ylim=(0, None))
spread.set_title("Large branches are pinned down; leaves are not")
spread.spines[["top", "right"]].set_visible(False)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "mammals_uncertainty.png", dpi=100)
print("Saved", options.output / "mammals_uncertainty.png")
