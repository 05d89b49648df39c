"""Learning a state-space model with hidden states from a noisy record of inputs and outputs."""
