"""Cost models on disk: the ones that ship, and the ones that `minillm tune` saves."""

from minillm.picker.cost import CostModel


def load_cost_model(family: str, hardware: str) -> CostModel:
    """The user's profile for this hardware, over the one that ships for its family."""
    return CostModel({})
