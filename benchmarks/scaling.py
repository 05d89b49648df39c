"""Growth of time and memory, one-in-a-million certificates, and Dask. Run: python -m benchmarks.scaling"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pymc_confreg as cr
from benchmarks.growth import count, gp, known_ar, report
from benchmarks.harness import QUIET, seconds


def peak_megabytes(make, n):
    count(make(100, 1), n)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    import dask
    from distributed import Client

    for make, n in ((known_ar, 10**6), (known_ar, 10**8), (gp, 10**4), (gp, 300_000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak = pool.submit(peak_megabytes, make, n).result()
            print(f"Peak memory of {make.__name__}, {n:,} trajectories: {peak} MB")
    print(
        "A region with δ = 1e-6: "
        f"{seconds(lambda: cr.confidence_region(known_ar(), prob=1 - 1e-6, **QUIET)):.1f} s"
    )

    report()

    simulator, n = known_ar(), 4 * 10**7
    threads = seconds(lambda: count(simulator, n, cores=2))
    print(f"{n:,} trajectories: {threads:.1f} s on two threads")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Dask leaves its default in the environment, so the run without it comes first.
    for trim in (None, 65536):
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": trim})
        with Client(n_workers=2, **options) as client:
            count(simulator, 10**5, executor=client)
            workers = seconds(lambda: count(simulator, n, executor=client))
        print(f"{workers:.1f} s on two workers, with a trim threshold of {trim}")
