"""The cost of starting, and Adam's memory, each measured in new processes beside geoopt."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

FIRST_STEP = """
import torch, {library} as library
ball = library.PoincareBall()
p = library.ManifoldParameter(ball.random(1000, 10), manifold=ball)
p.grad = torch.randn(1000, 10){sparse}
library.optim.{name}([p]).step()
"""

# Linux keeps a high-water mark of resident memory, and resets it on request.
MEMORY = """
import re, torch, {library} as library
def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def steps(rows):
    table = torch.empty(rows, 64).uniform_(-0.05, 0.05)
    p = library.ManifoldParameter(table, manifold=library.PoincareBall())
    p.grad = torch.randn(rows, 64)
    open("/proc/self/clear_refs", "w").write("5")
    before, optimizer = status("VmRSS"), library.optim.RiemannianAdam([p])
    for _ in range(3):
        optimizer.step()
    return (status("VmHWM") - before) / p.nbytes
steps(5000)
print(steps(200_000))
"""


def run(script, cache):
    start = time.perf_counter()
    command = [sys.executable, "-W", "ignore", "-c", script]
    # An installed package has bytecode, and a checkout must be allowed some to compare with it.
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, output


def main():
    for name, sparse in (("RiemannianAdam", ""), ("SparseRiemannianAdam", ".to_sparse(1)")):
        times = {"cold": [], "warm": [], "geoopt": []}
        for _ in range(5):
            # Steps keep no cache today; the two cases would show it if they came to need one.
            with tempfile.TemporaryDirectory() as cache:
                for case, seconds in times.items():
                    library = "geoopt" if case == "geoopt" else "riemopt"
                    seconds.append(
                        run(FIRST_STEP.format(library=library, name=name, sparse=sparse), cache)[0]
                    )
        cold, warm, peer = map(statistics.median, times.values())
        print(f"First step of {name}: geoopt {peer:.2f} s; {cold - peer:+.2f} cold, {warm - peer:+.2f} warm")
    for library in ("riemopt", "geoopt"):
        extra = float(run(MEMORY.format(library=library), "")[1])
        print(f"Adam's extra memory at 200,000×64, {library}: {extra:.2f}× the parameter")


if __name__ == "__main__":
    main()
