"""Summaries and plots, in ArviZ's manner."""
