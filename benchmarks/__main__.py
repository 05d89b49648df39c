"""Time every entry point beside its peers. Run: python -m benchmarks [--cold] [text ...]"""

from benchmarks import gp, harness, hmm, ode, ode_fits, questions, rollouts, verbs  # noqa: F401

harness.main()
