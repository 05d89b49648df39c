"""Blocks, seed streams, and the one loop that runs them."""
