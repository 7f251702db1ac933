"""Grouped-query attention with an online softmax."""

from treadle.motifs.attention.core import attend
