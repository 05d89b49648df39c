"""Geometry: families of nested regions, and how each is shaped on a design batch."""
