"""Treadle: compose compute kernels from motifs."""
