"""Choosing among the columns of a row: the best, the best few, or one at random."""

from treadle.motifs.choosing.sampling import best_index, draw
from treadle.motifs.choosing.top_k import choose_top
