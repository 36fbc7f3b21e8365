"""Renderers decide nothing. Text from a trace is data in every format: it is escaped here and nowhere else."""
