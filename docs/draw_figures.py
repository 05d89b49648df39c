"""Run the tutorial, and save its figures as the pictures that it shows."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
DOTS_PER_INCH = 85

if __name__ == "__main__":
    page = (DOCS / "tutorial.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    pictures = re.findall(r"\]\((figures/.*?)\)", page)
    for number, picture in zip(plt.get_fignums(), pictures, strict=True):
        plt.figure(number).savefig(DOCS / picture, dpi=DOTS_PER_INCH)
