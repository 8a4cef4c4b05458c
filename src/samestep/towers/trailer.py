"""The towers' losses, counts and norms. They travel behind the gradients, which saves a collective of their own."""

from dataclasses import dataclass

import torch

COLUMNS = 3  # a tower's sum, count and gradient norm


@dataclass(frozen=True)
class Totals:
    sums: list[float]
    counts: list[float]
    norms: list[float]
    used: list[float]  # for each parameter, how many towers gave it a gradient
    summed_norm: float


@dataclass(frozen=True)
class Trailer:
    """The layout of the values that follow the gradients in a message.

    Each tower writes its own row and zeros elsewhere, so adding the towers' trailers is exact.
    """

    num_towers: int
    num_parameters: int

    @property
    def size(self) -> int:
        return 2 * COLUMNS * self.num_towers + self.num_parameters

    def _rows(self, space: torch.Tensor) -> torch.Tensor:
        return space[: -self.num_parameters].view(self.num_towers, 2, COLUMNS)

    def write(self, space: torch.Tensor, tower: int, figures: torch.Tensor, used: list[bool]) -> None:
        """A float64 figure is kept as a rounded part and a remainder, since the gradients may be float32."""
        rows = self._rows(space.zero_())
        rows[tower, 0] = figures
        rows[tower, 1] = (figures - rows[tower, 0]).nan_to_num(0, 0, 0)
        space[-self.num_parameters :].copy_(torch.tensor(used, dtype=space.dtype), non_blocking=True)

    def read(self, space: torch.Tensor, summed_norm: torch.Tensor) -> Totals:
        """The one point at which a step waits for its device."""
        space = space.real.double()
        values = torch.cat(
            [self._rows(space).sum(1).T.flatten(), space[-self.num_parameters :], summed_norm[None]]
        ).tolist()
        sums, counts, norms = (values[i * self.num_towers : (i + 1) * self.num_towers] for i in range(COLUMNS))
        return Totals(sums, counts, norms, values[COLUMNS * self.num_towers : -1], values[-1])
