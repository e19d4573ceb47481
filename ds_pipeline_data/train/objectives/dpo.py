"""Direct preference optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

import torch
from torch.nn import functional

from .outputs import IGNORED, Outputs
from .protocol import PREFERENCE_METRICS, Batch, Metrics, Objective, preference_metrics


class DPO(Objective):
    """Raises the chosen answer's probability against the rejected one's, both relative to a reference model.

    Args:
        beta: The factor from a log-ratio of probabilities to a reward. The larger, the nearer the model stays to its
            reference.
        loss: "sigmoid", or "ipo". As in TRL, IPO divides each log-ratio by its answer's number of tokens.
    """

    pairs = True
    needs_reference = True
    # The reference has none, so it would only add noise to the rewards.
    dropout = False
    metrics = PREFERENCE_METRICS
    # Also for a subclass whose constructor doesn't call this one, as a dataclass's doesn't.
    beta = 0.1
    _is_ipo = False

    def __init__(self, beta: float = beta, loss: str = "sigmoid") -> None:
        if loss not in ("sigmoid", "ipo"):
            raise ValueError(f"loss is {loss!r}. Use sigmoid or ipo.")
        if not beta > 0:
            raise ValueError(f"beta is {beta!r}. It must be above 0.")
        self.beta = beta
        self._is_ipo = loss == "ipo"

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, Metrics]:
        log_ratios = outputs.log_probs().sum(-1) - outputs.reference
        if self._is_ipo:
            chosen, rejected = (log_ratios / (batch["labels"][..., 1:] != IGNORED).sum(-1).clamp(min=1)).unbind(1)
            losses = (chosen - rejected - 1 / (2 * self.beta)).square()
        else:
            chosen, rejected = log_ratios.unbind(1)
            losses = -functional.logsigmoid(self.beta * (chosen - rejected))
        return losses.sum(), preference_metrics(self.beta * log_ratios)
