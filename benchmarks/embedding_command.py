"""The whole `riemopt embed` job on a large file: reading, closure, training, saving and scoring.

    python -m benchmarks.embedding_command EDGES [flags of riemopt embed]

NCBI's taxonomy is `nodes.dmp` in its `taxdump` archive, or any table of its children and parents.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edges", type=Path)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "riemopt", "embed", arguments.edges, "-o", Path(folder) / "model"]
        start = time.perf_counter()
        done = subprocess.run([*command, "--json", *flags], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - start
    result, usage = json.loads(done.stdout), resource.getrusage(resource.RUSAGE_CHILDREN)
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(
        f"{result['nodes']:,} nodes in {result['dim']}D, {result['epochs']} epochs: MAP {result['map']:.4f}, "
        f"mean rank {result['mean_rank']:.3f} on {result['scored_nodes']:,} nodes; {seconds:.0f} s in all "
        f"({usage.ru_utime + usage.ru_stime:.0f} s of CPU), {result['seconds']:.0f} s to train and save; "
        f"peak memory {gigabytes:.2f} GB",
        *result["advice"],
        sep="\n",
    )


if __name__ == "__main__":
    main()
