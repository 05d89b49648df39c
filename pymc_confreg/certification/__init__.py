"""Simulate, shape, score, threshold."""
