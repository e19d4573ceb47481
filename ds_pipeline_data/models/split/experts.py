"""Recognising the weights of a mixture's experts, which transformers keeps as stacks of matrices."""

from torch import nn


def stacked_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return a module's own parameters that have a matrix for each expert, by their names."""
    if isinstance(module, nn.Conv1d):
        return {}
    parameters = module.named_parameters(recurse=False)
    return {name: parameter for name, parameter in parameters if parameter.ndim == 3 and min(parameter.shape) > 1}
