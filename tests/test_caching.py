"""Kernels that are kept on disk are never stale, and work with no disk to keep them on."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pymc_confreg
from pymc_confreg import caching

PACKAGE = Path(pymc_confreg.__file__).parent
KERNEL = """
from pymc_confreg.arrays import kernel
from pymc_confreg.inner import (
    factor,
)

@kernel
def scaled(x):
    return factor() * x
"""
INNER = """
import numba
from pymc_confreg.number import NUMBER

@numba.njit
def factor():
    return NUMBER
"""
RUN = (
    "from pymc_confreg.outer import scaled; "
    "print(scaled(1.0), sum(scaled.stats.cache_hits.values()))"
)


@pytest.fixture
def install(tmp_path):
    """A copy of the package with one more kernel, which holds a number from two files away."""
    package = tmp_path / "pymc_confreg"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "outer.py").write_text(KERNEL)
    (package / "inner.py").write_text(INNER)
    (package / "number.py").write_text("NUMBER = 2.0")
    return package


def run(install, code=RUN, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(install.parent), "PYTHONDONTWRITEBYTECODE": "1", **variables}
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=environment, cwd=install.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_an_upgrade_of_an_inlined_file_is_seen(install):
    assert run(install) == ["2.0", "0"]
    assert run(install) == ["2.0", "1"]
    (install / "number.py").write_text("NUMBER = 3.0")
    assert run(install) == ["3.0", "0"]


def test_no_place_for_a_cache(install):
    # A file in a folder's place stops even a user whom permissions do not.
    blocked = install / "__pycache__"
    blocked.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocked))
    assert run(install, **places) == ["2.0", "0"]


def test_a_cache_that_fails_after_the_import(install):
    lose_the_folder = (
        "import pathlib, shutil, pymc_confreg.outer; folder = 'pymc_confreg/__pycache__'; "
        "shutil.rmtree(folder); pathlib.Path(folder).touch(); "
    )
    assert run(install, lose_the_folder + RUN) == ["2.0", "0"]


def test_generated_code_with_no_place_for_a_cache(tmp_path, monkeypatch):
    from pymc_confreg.compilation import scalar

    (tmp_path / "file").touch()
    monkeypatch.setattr("pytensor.link.numba.cache.NUMBA_CACHE_PATH", tmp_path / "file" / "numba")
    source = "def double(x):\n    return 2 * x"
    assert scalar.jit(scalar.define(source, key=source), cache=True)(4) == 8
    assert scalar.compile_step.__wrapped__("def step(work):\n    work[0] = 1.0").address


def test_simulating_with_no_home(tmp_path):
    code = (
        "import pymc as pm, pymc_confreg as cr, pymc_confreg.gp, pymc_confreg.hmm; "
        "step = lambda x, p: pm.math.log(1 + pm.math.exp(x)) + pm.Normal.dist(1, 0); "
        "paths = cr.simulate(cr.from_dynamics(None, step, x0=800.0, steps=3), 2)['x'].values; "
        "cr.ode.solve(lambda y, t, p: -y, y0=1.0, times=[0, 1]); "
        "print(*paths[:, -1])"
    )
    (tmp_path / "file").touch()
    flags = f"base_compiledir={(tmp_path / 'file' / 'pytensor').as_posix()}"
    assert run(PACKAGE, code, PYTENSOR_FLAGS=flags) == ["803.0", "803.0"]


def test_every_import_is_seen_and_no_kernel_has_a_cache_of_its_own():
    for file in PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        seen = caching.source_files(module)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, file
                stem = PACKAGE.parent.joinpath(*node.module.split("."))
                files = [stem.with_suffix(".py"), *(stem / f"{n.name}.py" for n in node.names)]
                assert seen.issuperset(filter(Path.exists, files)), file
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(
                ("numba", "kernel")
            ):
                assert "cache" not in [keyword.arg for keyword in node.keywords], file
