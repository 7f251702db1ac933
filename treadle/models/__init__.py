"""Language models: their files, their architecture as plain ops, and generation."""

from treadle.models.model import Model, load_model
