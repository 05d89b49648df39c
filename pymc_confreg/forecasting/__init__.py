"""A PyMC model at other rows than it was fitted to: later ones, or new ones.

The right answer to ``steps=K`` is the same model on a time axis K longer, given the fitted past.
``growth`` finds the axes that are time, ``stretching`` (or ``pairing``, for ``future=``) builds the
longer model, ``continuation`` simulates its new rows, and ``checks`` holds the result against
PyTensor's own values. ``prediction`` decides what a call without ``steps`` means.
"""
