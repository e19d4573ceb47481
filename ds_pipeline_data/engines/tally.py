"""What a mixture of experts counts of its routing in training, for the meter to read after each step."""

from collections.abc import Hashable
from typing import Any

import torch


class RoutingTally:
    """One rank's sums over a step's micro-batches. They stay on the device until they are asked for.

    A layer that is recomputed counts every micro-batch twice, which leaves its experts' shares as they are.
    """

    def __init__(self) -> None:
        self._loads: dict[Hashable, torch.Tensor] = {}
        self._auxiliary_loss: torch.Tensor | None = None

    def add_loads(self, router: Hashable, loads: torch.Tensor) -> None:
        """Add how many tokens one router has sent to each of its experts."""
        self._loads[router] = self._loads[router] + loads if router in self._loads else loads

    def add_auxiliary_loss(self, loss: torch.Tensor) -> None:
        """Add the auxiliary part of a micro-batch's loss."""
        self._auxiliary_loss = loss.detach() + (0 if self._auxiliary_loss is None else self._auxiliary_loss)

    def take(self) -> "RoutingTally":
        """Return the sums so far, and begin again from nothing."""
        taken = RoutingTally()
        taken._loads, self._loads = self._loads, {}
        taken._auxiliary_loss, self._auxiliary_loss = self._auxiliary_loss, None
        return taken

    def loads(self) -> dict[str, list[int]]:
        """Return the tokens that each expert has got, by its router."""
        return {str(router): loads.tolist() for router, loads in self._loads.items()}

    def auxiliary_loss(self) -> float | None:
        """Return the sum of the auxiliary losses, or None if this rank has computed none."""
        return None if self._auxiliary_loss is None else float(self._auxiliary_loss)


def tally_of(module: Any) -> RoutingTally:
    """Return the tally that `pipeline_module` has given a module, or an empty one for any other module."""
    tally = getattr(module, "routing_tally", None)
    return tally if isinstance(tally, RoutingTally) else RoutingTally()
