"""Matmul: its schedules, their tilings, and the route table that chooses among them."""

from treadle.motifs.matmul.core import project, project_batches
from treadle.motifs.matmul.grouped import project_each
