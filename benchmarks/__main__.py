"""Time every entry point beside its peers. Run: python -m benchmarks [--cold] [text ...]"""

from benchmarks import harness, rollouts  # noqa: F401

harness.main()
