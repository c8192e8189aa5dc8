"""Running the docs' code samples."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_samples(page, folder, **names):
    """Runs the page's Python blocks in one namespace, and returns each block's `loader`."""
    os.chdir(folder)
    loaders = []
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
        loaders.append(names.get("loader"))
    return loaders
