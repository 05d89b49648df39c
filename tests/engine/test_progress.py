"""The progress bar in a notebook."""

import sys
import warnings
from types import SimpleNamespace

import rich.console

from pymc_confreg.engine.progress import progress_bar


def test_a_notebook_without_widgets_gets_a_bar_and_no_warning(monkeypatch):
    shown = []

    def display(content, **options):
        shown.append(content)
        return SimpleNamespace(update=display)

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with warnings.catch_warnings(action="error"), progress_bar("Simulating", 1000) as advance:
        for done in range(500):
            advance(done + 1)
    assert len(shown) < 100
    assert 'value="50"' in shown[-2]["text/html"]
    assert shown[-1] == {"text/plain": ""}
