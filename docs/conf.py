"""Sphinx settings."""

project = "pymc-confreg"
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "pydata_sphinx_theme"
myst_heading_anchors = 3
numpydoc_show_class_members = False
autodoc_typehints = "none"
