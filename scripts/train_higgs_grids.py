"""Trains the grids that HIGGS rounds to, and writes them to the package's grids.json.

    python scripts/train_higgs_grids.py

Nothing is sampled: the Gaussian is integrated over each Voronoi cell. Lloyd's method finds a local optimum, and a
seeded population that is shaken and thinned finds a good one.
"""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

OUTPUT = Path(__file__).parent.parent / "src/packweight/formats/higgs/grids.json"
SEED = 0
FAR = 7.0  # the Gaussian has no mass to speak of beyond this
POPULATION, SURVIVORS = 24, 6
NEIGHBOURS = 11  # enough to bound a cell while searching; errors are measured with all points
MOMENTUM = 0.85
# Gauss-Legendre nodes and weights on [0, 1], from the eigenvectors of the Jacobi matrix.
_ORDERS = torch.arange(1, 12, dtype=torch.float64)
_ROOTS, _VECTORS = torch.linalg.eigh(torch.diag(_ORDERS / (4 * _ORDERS**2 - 1).sqrt(), -1))
NODES, WEIGHTS = (_ROOTS + 1) / 2, _VECTORS[0] ** 2


def density(x: Tensor) -> Tensor:
    return torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def train_line(count: int) -> tuple[Tensor, float]:
    """The Lloyd-Max quantizer, which has only one local optimum, and its error."""
    points, far = torch.linspace(-2, 2, count, dtype=torch.float64), torch.tensor([FAR])
    for _ in range(3000):
        edges = torch.cat([-far, (points[1:] + points[:-1]) / 2, far])
        mass = torch.special.ndtr(edges).diff()
        points = -density(edges).diff() / mass
    return points, 1 - float(mass @ points**2)


def cell_edges(points: Tensor, floor: float, neighbours: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each cell's sides inside the box [floor, FAR]^2: outward normal, distance from the origin, and both ends."""
    nearest = torch.cdist(points, points).topk(neighbours + 1, largest=False).indices[..., 1:]
    others = points[torch.arange(len(points))[:, None, None], nearest]
    normals = torch.nn.functional.normalize(others - points[:, :, None], dim=-1)
    offsets = (normals * (others + points[:, :, None])).sum(-1) / 2
    walls = points.new_tensor([[1, 0, FAR], [0, 1, FAR], [-1, 0, -floor], [0, -1, -floor]])
    walls = walls.expand(*points.shape[:2], -1, -1)
    normals, offsets = torch.cat([normals, walls[..., :2]], -2), torch.cat([offsets, walls[..., 2]], -1)

    # Side i is the line offset[i] * normal[i] + t * tangent[i]. Side j limits it to t * slope <= room.
    slope = torch.stack([-normals[..., 1], normals[..., 0]], -1) @ normals.mT
    room = offsets[..., None, :] - offsets[..., None] * (normals @ normals.mT)
    room.diagonal(dim1=-2, dim2=-1).fill_(1)
    limit = (room / slope).clamp(-2 * FAR, 2 * FAR)
    behind = slope.signbit()
    start, stop = limit.where(behind, -2 * FAR).amax(-1), limit.where(~behind, 2 * FAR).amin(-1)
    return normals, offsets, start, stop.maximum(start)


def cell_moments(points: Tensor, floor: float, neighbours: int) -> tuple[Tensor, Tensor]:
    """Each cell's mass and first moment, as integrals along its sides (the divergence theorem)."""
    normals, offsets, start, stop = cell_edges(points, floor, neighbours)
    flux = density(offsets) * (torch.special.ndtr(stop) - torch.special.ndtr(start))
    radii = offsets[..., None] ** 2 + (start[..., None] + (stop - start)[..., None] * NODES) ** 2 + 1e-30
    mass = ((-torch.expm1(-radii / 2) / radii) @ WEIGHTS * offsets * (stop - start)).sum(-1) / (2 * math.pi)
    return mass[..., None], -(flux[..., None] * normals).sum(-2)


def plane_error(points: Tensor, floor: float) -> float:
    """The mean squared error per coordinate."""
    mass, moment = cell_moments(points[None], floor, len(points) - 1)
    return 1 - float((2 * points * moment - points**2 * mass).sum() / mass.sum()) / 2


def settle(points: Tensor, floor: float, steps: int, neighbours: int = NEIGHBOURS) -> Tensor:
    """Lloyd's method with momentum, on a batch of grids."""
    velocity = torch.zeros_like(points)
    for _ in range(steps):
        mass, moment = cell_moments(points, floor, neighbours)
        velocity = MOMENTUM * velocity + 1.5 * (moment / mass.clamp(min=1e-9) - points).clamp(-0.1, 0.1)
        points = floor + (points + velocity - floor).abs()
    return points


def shake(points: Tensor, floor: float) -> Tensor:
    """Moves one point of each grid elsewhere, and jolts those around a second."""
    grids, (moved, target, jolted) = torch.arange(len(points)), torch.randint(points.shape[1], (3, len(points)))
    nearby = (points - points[grids, jolted, None]).norm(dim=-1, keepdim=True) < 1.2 * torch.rand(len(points), 1, 1)
    points = points + 0.12 * nearby * torch.randn_like(points)
    newcomers = points[grids, target] + 0.1 * torch.randn(len(points), 2)
    points[grids[::2], moved[::2]] = newcomers[::2]
    return floor + (points - floor).abs()


def train_plane(count: int, generations: int, quadrant: bool = False) -> tuple[Tensor, float]:
    floor = 0.0 if quadrant else -FAR
    # The best density of points is the square root of the Gaussian's. A sunflower spiral spreads them evenly.
    rank = torch.arange(count, dtype=torch.float64)
    radius = (-4 * torch.log1p(-(rank + 0.5) / (count + 1))).sqrt()
    turns = (rank * (math.sqrt(5) - 1) / 2 + torch.rand(POPULATION, 1) + 0.03 * torch.randn(POPULATION, count)) % 1
    population = torch.view_as_real(torch.polar(radius, turns * math.pi * (0.5 if quadrant else 2)))
    best: list[tuple[float, Tensor]] = []
    for _ in range(generations):
        ranked = best + [(plane_error(grid, floor), grid) for grid in settle(population, floor, 60)]
        # Grids with the same error are the same optimum, and one copy is enough.
        distinct = {round(math.log(error), 4): (error, grid) for error, grid in sorted(ranked, key=lambda r: -r[0])}
        best = [distinct[key] for key in sorted(distinct)[:SURVIVORS]]
        population = shake(torch.stack([best[i % len(best)][1] for i in range(POPULATION)]), floor)
    points = settle(best[0][1][None], floor, 300, count - 1)[0]
    error = plane_error(points, floor)
    if quadrant:  # bit 6 of a code negates the first coordinate and bit 7 the second
        points = (points * torch.tensor([[1, 1], [-1, 1], [1, -1], [-1, -1]])[:, None]).flatten(0, 1)
    return points, error


def main() -> None:
    torch.manual_seed(SEED)
    grids = {f"b{bits}_p1": train_line(2**bits) for bits in (2, 3, 4)}
    grids |= {"b2_p2": train_plane(16, 4), "b3_p2": train_plane(64, 10), "b4_p2": train_plane(64, 50, quadrant=True)}
    for name, (_, error) in grids.items():
        print(f"{name}: mean squared error {error:.6f}")
    lines = [f'"{name}": {json.dumps(points.round(decimals=5).tolist())}' for name, (points, _) in grids.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
