"""Where do these compass-and-dip readings point? A posterior on the sphere, drawn with RHMC.

The readings are von Mises-Fisher about an unknown direction. Under a uniform prior the posterior is von
Mises-Fisher too, so the sampler's answer can be set beside the exact one.
"""

import argparse
import math
from pathlib import Path

import torch
from tqdm import trange

import riemopt

CHAINS = 64
CONCENTRATION = 2.0
# Simulated (azimuth, elevation) readings, in degrees.
READINGS = [(35, 20), (80, 55), (10, 48), (52, -12), (-25, 31), (61, 38), (120, 15), (28, 72)]


def unit_vectors(angles):
    azimuth, elevation = torch.tensor(angles, dtype=torch.float64).deg2rad().T
    return torch.stack([elevation.cos() * azimuth.cos(), elevation.cos() * azimuth.sin(), elevation.sin()], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer draws")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    burn_in, steps = (30, 100) if arguments.quick else (100, 1000)

    torch.manual_seed(0)
    readings, sphere = unit_vectors(READINGS), riemopt.Sphere()
    direction = riemopt.ManifoldParameter(sphere.random(CHAINS, 3, dtype=torch.float64), manifold=sphere)

    def log_posterior():
        return CONCENTRATION * (direction @ readings.T).sum(1)

    sampler = riemopt.RHMC([direction], epsilon=0.12, n_steps=4, chains=CHAINS)
    draws = []
    for step in trange(burn_in + steps, desc="RHMC"):
        sampler.burnin = step < burn_in
        sampler.step(log_posterior)
        if not sampler.burnin:
            draws.append(direction.detach().clone())
    trace = riemopt.Trace(
        {"direction": torch.stack(draws, 1)},
        torch.stack(sampler.log_probs, 1),
        manifolds={"direction": sphere},
    )

    resultant = CONCENTRATION * readings.sum(0)
    kappa, mode = resultant.norm().item(), resultant / resultant.norm()
    exact = 1 / math.tanh(kappa) - 1 / kappa
    by_chain = (trace.draws["direction"] @ mode).mean(1)
    estimate, error = by_chain.mean().item(), by_chain.std().item() / math.sqrt(CHAINS)
    print(f"{CHAINS} chains × {steps} draws, {sampler.rejection_rate.mean():.1%} of proposals rejected")
    print(f"Mean cosine to the mode: estimate {estimate:.4f} ± {error:.4f}, exact {exact:.4f}")
    print(
        f"Mean direction: {math.degrees(sphere.dist(trace.mean('direction'), mode)):.2f}° from the exact one"
    )

    picture = arguments.output / "sphere-posterior.png"
    trace.thin(max(steps // 50, 1)).plot_sphere("direction").savefig(picture, dpi=130)
    print(f"Saved {picture}")
    if abs(estimate - exact) > 4 * error:
        raise SystemExit("The estimate is more than four standard errors from the exact value.")


if __name__ == "__main__":
    main()
