"""A PyMC model tied to a trace and to data. The model itself is never changed."""
