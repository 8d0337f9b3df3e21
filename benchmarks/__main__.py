"""Every comparison of speed, one process after another. It takes up to an hour."""

import subprocess
import sys

RUNS = [
    ["networks"],
    ["maps"],
    ["nearest"],
    ["convolution"],
    ["steps", "--json", "output/steps.json"],
    ["chart", "output/steps.json", "output/steps.png"],
    ["operations"],
    ["startup"],
    ["keeper"],
    ["convergence"],
    ["constrained"],
    ["adapters"],
    ["matrices"],
    ["sampler_steps"],
    ["sample_speed"],
    ["adaptation"],
    ["evidence_speed"],
    ["sample_curved"],
    ["minibatch_scaling"],
    ["embedding_speed"],
    ["solvers"],
    ["solver_iterations"],
]

failed = []
for name, *arguments in RUNS:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
