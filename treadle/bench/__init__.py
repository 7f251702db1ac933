"""Timing ops and models against the machine's limits and against peers. See docs/bench.md."""
