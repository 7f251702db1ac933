"""Motifs that work row by row: maps, reductions, gathering and publishing."""

from treadle.motifs.rows.core import op
from treadle.motifs.rows.gather import gather
from treadle.motifs.rows.publish import publish
