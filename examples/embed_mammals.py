"""Embed WordNet's 1,182 mammals in a five-dimensional Poincaré ball, with a plain PyTorch loop.

    python examples/embed_mammals.py [--quick] [--output DIR]

Each animal learns to pick an ancestor from among 50 decoys, by distance alone. Nickel and Kiela (2017)
report MAP 0.927 and mean rank 1.26 on this task. For your own hierarchy, `riemopt embed` is much faster.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import embedding
from tqdm import trange

import riemopt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="a short run, which only shows that it works")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)

epochs, batch_size, n_decoys, sharpness = 3 if options.quick else 300, 256, 50, 3.0
edges = riemopt.wordnet_mammals()
pairs, n_nodes = torch.from_numpy(edges.indices), len(edges.names)
is_related = torch.eye(n_nodes, dtype=torch.bool)
is_related[pairs[:, 0], pairs[:, 1]] = True

ball = riemopt.PoincareBall()
points = riemopt.ManifoldParameter(ball.random(n_nodes, 5, std=1e-3, dtype=torch.float64))
optimizer = riemopt.RiemannianAdam([points])
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=epochs, cycle_momentum=False)

for _ in (bar := trange(epochs, desc="embedding mammals", unit="epoch")):
    for batch in pairs[torch.randperm(len(pairs))].split(batch_size):
        # Half the decoys are ancestors of something, which is what sorts out the large branches.
        popular = pairs[torch.randint(len(pairs), (len(batch), n_decoys // 2)), 1]
        rows = torch.cat([batch, popular, torch.randint_like(popular, n_nodes)], dim=1)
        found = embedding(rows, points, sparse=True)  # so only these rows will be stepped
        logits = -sharpness * ball.dist(found[:, :1], found[:, 1:])
        decoys = logits[:, 1:].masked_fill(is_related[rows[:, :1], rows[:, 2:]], -torch.inf)
        loss = -torch.cat([logits[:, :1], decoys], dim=1).log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    scheduler.step()
    bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

scores = riemopt.score_embedding(points, edges)
print(f"MAP {scores.map:.3f}, mean rank {scores.mean_rank:.2f} (the paper: 0.927 and 1.26)")
picture = options.output / "mammals.png"
riemopt.plot_disk(points, edges, picture, rename=lambda name: name.split(".")[0].replace("_", " "))
print(f"Saved {picture}")
