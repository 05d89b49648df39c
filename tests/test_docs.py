"""The code in the README and the manual runs as printed."""

import functools
import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import pymc_confreg as cr

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(page for page, blocks in BLOCKS.items() if blocks))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The pages set no seed, and a rare unlucky fit is rightly refused.
    monkeypatch.setattr(pm, "sample", functools.partial(pm.sample, random_seed=0))
    exec(
        "\n".join(BLOCKS[page]),
        {"__name__": "__main__"} | ({} if page == "README.md" else {"np": np, "pm": pm, "cr": cr}),
    )


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r":: pymc_confreg\.(\S+)", page))
    families = {"gp": cr.gp, "hmm": cr.hmm, "ode": cr.ode}
    public = {f"{family}.{name}" for family, one in families.items() for name in one.__all__}
    assert listed == public | set(cr.__all__) - {*families, "HiddenMarkov"}
