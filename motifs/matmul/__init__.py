"""Matmul: its schedules, their tilings, and the route table that chooses among them."""

from treadle.motifs.matmul.core import project
