"""hipDNN's pointwise modes."""

from treadle.motifs.pointwise.applying import apply_mode
from treadle.motifs.pointwise.modes import MODES
