"""One table of hyperbolic points, trained by several processes.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--shard]

By default every process holds the table, and DDP averages its sparse gradients. With --shard, FSDP2
splits it by rows. Under plain `python` it runs as one process, and prints the same losses.
"""

import argparse
import os
from importlib.resources import files

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import riemopt


class Hierarchy(torch.nn.Module):
    def __init__(self, nodes, sparse):
        super().__init__()
        self.table = riemopt.ManifoldEmbedding(nodes, 5, sparse=sparse, dtype=torch.float64)

    def forward(self, batch):
        """Each row of `batch` is a node, one of its ancestors, and some nodes drawn at random."""
        points = self.table(batch)
        return -(-self.table.manifold.dist(points[:, :1], points[:, 1:])).log_softmax(1)[:, 0].mean()


def mammals():
    lines = files("riemopt.embedding").joinpath("data/wordnet-mammals.tsv").read_text().splitlines()
    numbers = {}
    edges = [[numbers.setdefault(name, len(numbers)) for name in line.split("\t")] for line in lines]
    return torch.tensor(edges), len(numbers)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shard", action="store_true", help="split the table over the processes")
    parser.add_argument("--quick", action="store_true", help="a few steps, as a check")
    parser.add_argument("--output", help="unused: this example saves nothing")
    arguments = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    # With one seed, all processes draw the same batch, and each takes its share.
    torch.manual_seed(0)
    edges, nodes = mammals()
    model = network = Hierarchy(nodes, sparse=not arguments.shard)
    if world > 1:
        dist.init_process_group("gloo")
        if arguments.shard:
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)))
        else:
            network = torch.nn.parallel.DistributedDataParallel(model)
    # FSDP2 replaces the parameter with a plain one, so the group names the manifold.
    group = {"params": [model.table.weight], "manifold": model.table.manifold}
    optimizer = riemopt.RiemannianAdam([group], lr=0.05, lazy=True)

    for step in range(1, 21 if arguments.quick else 501):
        batch = torch.cat([edges[torch.randint(len(edges), (240,))], torch.randint(nodes, (240, 10))], 1)
        optimizer.zero_grad()
        loss = network(batch.chunk(world)[rank])
        loss.backward()
        optimizer.step()
        if step % (10 if arguments.quick else 100) == 0:
            total = loss.detach()
            if world > 1:
                dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}: loss {total / world:.4f}")
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
