"""Time every entry point beside its peers. Run: python -m benchmarks [--quick] [--cold] [text ...]"""

import argparse
import json
import sys

from benchmarks import gp, harness, hmm, ode, ode_fits, questions, rollouts, verbs  # noqa: F401

# A case or two of each kind, at full size, for which neither we nor the peers take long.
QUICK = (
    "certify: pm.AR, 100 steps",
    "certify: GARCH11",
    "Poisson feedback",
    "exit_times",
    "simulate: from_dynamics",
    "posterior_to_confidence",
    "from_pymc, truncated normal",
    "panel of 1,000 series, 100 steps, joint",
    "from_function",
    "from_paths, 4,000 by 50",
    "contains: 50,000",
    "HMM rollouts",
    "hmm.fit: 5 states, 1,000 values",
    "state_probabilities: 4,000 draws, 100 values",
    "gp.fit: pendulum, 50 pairs",
    "from_gp: pendulum, 500 pairs, 100 steps",
    "from_ode: EK1 samples, d = 2",
    "forecast: AR(2), 4,000 draws, 20 steps",
    "contrast: Poisson",
)

parser = argparse.ArgumentParser(description="Time every entry point beside its peers.")
parser.add_argument("only", nargs="*", help="run the cases whose name has one of these texts")
parser.add_argument(
    "--quick", action="store_true", help="run a few cases, and check how time grows with size"
)
parser.add_argument(
    "--cold", action="store_true", help="also time the first call with empty compile caches"
)
parser.add_argument("--list", action="store_true", help="name the chosen cases, and run none")
parser.add_argument("--child", help=argparse.SUPPRESS)
parser.add_argument("--first-only", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()

if arguments.child:
    print(json.dumps(harness.measure(arguments.child, arguments.first_only)))
    sys.exit()
names = harness.named([*arguments.only, *(QUICK if arguments.quick else ())] or [""])
if arguments.list:
    print(*names, sep="\n")
    sys.exit()
faults = harness.run(names, arguments.cold)
if arguments.quick:
    # Imported late, so that its models do not count in the memory of each case.
    from benchmarks import growth

    faults += growth.report()
sys.exit("\n".join(faults) or None)
