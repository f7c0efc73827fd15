"""Families of Hugging Face models: a config translation and a table of names, each used both ways."""

from trainkit.formats.families.family import HFModelConfig, WeightMap
from trainkit.formats.families.reading import linear_weight_maps, read_config, weight_maps
from trainkit.formats.families.writing import arithmetic_of, write_config

__all__ = [
    "HFModelConfig",
    "WeightMap",
    "arithmetic_of",
    "linear_weight_maps",
    "read_config",
    "weight_maps",
    "write_config",
]
