"""The edge between labelled trajectories and the plain matrices that run inside."""
