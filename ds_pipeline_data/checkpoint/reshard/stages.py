"""Which saved stage had a layer or a tensor that this rank has."""

from collections.abc import Iterable

from ...engines.protocol import StageModel
from ..index import SavedStage


class SavedStages:
    """The saved stages of one tensor rank, seen from a live rank's part of the model.

    Attributes:
        all: Those stages.
        total_layers: The number of layers in the saved model.
        nearest: The stage that had this rank's first layer. What isn't kept by tensor is taken from it.
        same_layers: Whether that stage had exactly this rank's layers.
        overlapping: The stages that had any of them, beginning with that one.
    """

    def __init__(self, index: list[SavedStage], tensor_rank: int, model: StageModel) -> None:
        self._model = model
        self.all = [stage for stage in index if stage.tensor_rank == tensor_rank]
        self._by_layer = {layer: stage for stage in self.all for layer in stage.layers}
        self.total_layers = len(self._by_layer)
        first_layer = min(model.layers, default=0)
        self.nearest = self._by_layer.get(first_layer, self.all[0])
        self.same_layers = self.nearest.layers == model.layers
        others = [stage for stage in self.all if stage is not self.nearest and set(stage.layers) & set(model.layers)]
        self.overlapping = [self.nearest, *others]

    def holding(self, name: str) -> SavedStage:
        """Return the stage whose copy of a tensor this rank goes on from."""
        if self.same_layers:
            return self.nearest
        layers = self._model.layers_holding(name)
        # What belongs to no layer is on every stage, and is used on the one that computes the loss.
        layer = layers[0] if layers else self.total_layers - 1
        return self._by_layer.get(layer, self.nearest)

    def holding_any(self, names: Iterable[str]) -> list[SavedStage]:
        """Return the stages that `holding` gives for some tensors, each once, in the order of the tensors."""
        by_key = {self.holding(name).key: self.holding(name) for name in names}
        return list(by_key.values())

    def first_holding(self, name: str) -> SavedStage:
        """Return the first stage that had a tensor. Of a tied weight's copies, training keeps that stage's."""
        holders = [stage for stage in self.all if name in stage.weights]
        return min(holders, key=lambda stage: stage.stage, default=self.nearest)
