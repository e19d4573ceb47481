"""What each checkpoint of a run records of the run."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from .best import Best
from .launches import Launch

# The record's key in a checkpoint's metadata.
RECORD_KEY = "run"


@dataclass
class RunRecord:
    """A run up to some step. It is the same on every rank, and lets a checkpoint be used without its run's folder.

    Attributes:
        launch: The launch that trained that step.
        total_tokens: The tokens trained on so far, or None if they weren't counted.
        best: The best evaluation that has a checkpoint, under `checkpoint.best`.
        evaluations_since_best: How many evaluations in a row haven't improved on it.
    """

    launch: Launch
    total_tokens: int | None = 0
    best: Best | None = None
    evaluations_since_best: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the record as a checkpoint stores it."""
        return {
            # The checkpoint has a data state of its own.
            "launch": dataclasses.replace(self.launch, data_state=None).to_json(),
            "total_tokens": self.total_tokens,
            "best": None if self.best is None else dataclasses.asdict(self.best),
            "evaluations_since_best": self.evaluations_since_best,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "RunRecord":
        """Return the record that `to_json` gave."""
        best = None if stored["best"] is None else Best(**stored["best"])
        launch = Launch.from_json(stored["launch"])
        return RunRecord(launch, stored["total_tokens"], best, stored.get("evaluations_since_best", 0))
