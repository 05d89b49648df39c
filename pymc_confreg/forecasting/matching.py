"""Where the fitted rows lie in a longer table, such as a panel that is sorted by group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_confreg.arrays import Array
from pymc_confreg.binding.data import same

type Tables = Sequence[tuple[Array, Array]]


def find_old_rows(old: int, length: int, tables: Tables, by_labels: Array | None) -> Array:
    """Return the positions at which most of some pairs of (fitted, longer) tables agree."""

    def agreement(places: Array) -> int:
        return sum(same(before, after[places]) for before, after in tables)

    candidates = [np.arange(old)] if by_labels is None else [by_labels, np.arange(old)]
    if agreement(candidates[0]) < len(tables):
        indices = [pair for pair in tables if pair[0].dtype.kind in "biu"]
        found = (_equal_rows(chosen) for chosen in (tables, indices) if chosen)
        candidates += [
            one for one in found if one is not None and _is_by_group(one, length, tables)
        ]
    return max(candidates, key=agreement)


def _is_by_group(places: Array, length: int, tables: Tables) -> bool:
    """Tell whether new rows come at the end of each group.

    A feature that has merely moved, as centred time does, also matches at other places.
    """
    if places[0] or (np.diff(places) < 0).any():
        return False
    starts = places[1:][np.diff(places) > 1]
    is_start = np.isin(np.arange(1, length), starts)
    changes = np.diff(np.hstack([after for _, after in tables]).astype(float), axis=0)
    within, between = changes[~is_start], changes[is_start]
    is_key = (within == 0).all(axis=0) & (between != 0)
    is_time = (within > 0).all(axis=0) & (between < 0)
    # Groups with no new rows end unseen, and a key then changes within a stretch too.
    is_sorted_key = (within >= 0).all(axis=0) & (within == 0).any(axis=0) & (between > 0)
    return bool((is_key | is_time | is_sorted_key).any(axis=1).all())


def _equal_rows(tables: Tables) -> Array | None:
    """Match each fitted row with an equal one, and the n-th of its kind with the n-th."""
    keys = []
    for side in zip(*tables, strict=True):
        hashes = pd.util.hash_pandas_object(pd.DataFrame(np.hstack(side) + 0.0), index=False)
        keys.append(pd.MultiIndex.from_arrays([hashes, hashes.groupby(hashes).cumcount()]))
    places = keys[1].get_indexer(keys[0])
    return places if (places >= 0).all() else None
