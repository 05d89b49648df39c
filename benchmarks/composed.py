"""Forecast random models, and compare each with the same model built on more rows.

Run: python -m benchmarks.composed [n] [first_seed] [--route steps|future]
One seed, with its tracebacks: python -m benchmarks.composed 1 SEED
"""

import argparse
import re
import time
from collections import Counter, defaultdict
from functools import partial
from multiprocessing import get_context

from models.composed import ROUTES, compose, judge

PROCESSES = 2
# A worker is replaced after this many seeds, since compiled code is never freed.
SEEDS_PER_WORKER = 250
VERDICTS = ("right", "refused", "wrong", "crashed")


def try_seed(seed, routes):
    recipe = compose(seed)
    return [judge(recipe, route) for route in routes]


def print_counts(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    possible = sum(outcome.recipe.has_answer(outcome.route) for outcome in outcomes)
    print(f"Right: {counts['right'] / max(possible, 1):.1%} of the {possible} that have an answer")


def print_refusals(outcomes):
    """Group the refusals of models that have an answer, by piece and by message."""
    possible = [outcome for outcome in outcomes if outcome.recipe.has_answer(outcome.route)]
    uses = Counter(piece for outcome in possible for piece in outcome.recipe.pieces)
    refused = [outcome for outcome in possible if outcome.verdict == "refused"]
    refused.sort(key=lambda outcome: len(outcome.recipe.pieces))
    by_piece = defaultdict(list)
    by_message = defaultdict(list)
    for outcome in refused:
        seed = outcome.recipe.frame.seed
        by_message[re.sub(r"\d+", "#", outcome.detail)[:90]].append(seed)
        for piece in outcome.recipe.pieces:
            by_piece[piece].append(seed)

    print("Refused though they have an answer, by piece, with the simplest seeds:")
    for piece in sorted(by_piece, key=lambda piece: -len(by_piece[piece]) / uses[piece]):
        seeds = by_piece[piece]
        share = len(seeds) / uses[piece]
        print(f"  {piece:20} {share:4.0%} of {uses[piece]:<5} {seeds[:4]}")
    print("By message:")
    for message, seeds in sorted(by_message.items(), key=lambda item: -len(item[1]))[:15]:
        print(f"  {len(seeds):4} {message!r} {seeds[:4]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n", type=int, nargs="?", default=2000)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--route", choices=ROUTES)
    arguments = parser.parse_args()
    routes = [arguments.route] if arguments.route else ROUTES
    if arguments.n == 1:
        for outcome in try_seed(arguments.first_seed, routes):
            print(outcome, outcome.traceback, sep="\n")
        return

    began = time.perf_counter()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.n)
    outcomes = []
    with get_context("spawn").Pool(PROCESSES, maxtasksperchild=SEEDS_PER_WORKER) as pool:
        for tried in pool.imap(partial(try_seed, routes=routes), seeds):
            outcomes += tried
            for outcome in tried:
                if outcome.verdict in ("wrong", "crashed"):
                    print(outcome, flush=True)
    for route in routes:
        print(f"\n{route}=")
        of_route = [outcome for outcome in outcomes if outcome.route == route]
        print_counts(of_route)
        print_refusals(of_route)
    print(f"\n{arguments.n} models in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
