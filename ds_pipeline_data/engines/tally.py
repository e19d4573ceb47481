"""What a model counts during a step, for the meter to read after it: its routing, and its loss's metrics."""

from collections.abc import Hashable
from typing import Any

import torch

from ..ratios import Ratio


class StepTally:
    """One rank's sums over a step's micro-batches. They stay on the device until they are asked for.

    A layer that is recomputed counts every micro-batch twice, which leaves its experts' shares as they are.
    """

    def __init__(self) -> None:
        self._loads: dict[Hashable, torch.Tensor] = {}
        self._auxiliary_loss: torch.Tensor | None = None
        self._metrics: dict[str, tuple[Any, Any]] = {}

    def add_loads(self, router: Hashable, loads: torch.Tensor) -> None:
        """Add how many tokens one router has sent to each of its experts."""
        self._loads[router] = self._loads[router] + loads if router in self._loads else loads

    def add_auxiliary_loss(self, loss: torch.Tensor) -> None:
        """Add the auxiliary part of a micro-batch's loss."""
        self._auxiliary_loss = loss.detach() + (0 if self._auxiliary_loss is None else self._auxiliary_loss)

    def add_metric(self, name: str, total: torch.Tensor | float, count: torch.Tensor | float) -> None:
        """Add a micro-batch's sum of a metric, and the count that the sum is to be divided by."""
        added = [
            value.detach().float() if isinstance(value, torch.Tensor) else float(value) for value in (total, count)
        ]
        before = self._metrics.get(name, (0, 0))
        self._metrics[name] = (before[0] + added[0], before[1] + added[1])

    def take(self) -> "StepTally":
        """Return the sums so far, and begin again from nothing."""
        taken = StepTally()
        taken._loads, self._loads = self._loads, {}
        taken._auxiliary_loss, self._auxiliary_loss = self._auxiliary_loss, None
        taken._metrics, self._metrics = self._metrics, {}
        return taken

    def loads(self) -> dict[str, list[int]]:
        """Return the tokens that each expert has got, by its router."""
        return {str(router): loads.tolist() for router, loads in self._loads.items()}

    def metrics(self) -> dict[str, Ratio]:
        """Return each metric's sum and count."""
        return {name: Ratio(float(total), float(count)) for name, (total, count) in self._metrics.items()}

    def auxiliary_loss(self) -> float | None:
        """Return the sum of the auxiliary losses, or None if this rank has computed none."""
        return None if self._auxiliary_loss is None else float(self._auxiliary_loss)


def tally_of(module: Any) -> StepTally:
    """Return the tally that `pipeline_module` has given a module, or an empty one for any other module."""
    tally = getattr(module, "step_tally", None)
    return tally if isinstance(tally, StepTally) else StepTally()
