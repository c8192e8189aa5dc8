"""Running the docs' code samples."""

import os
import re


def samples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_samples(page, folder, **names):
    """Runs the page's Python blocks in one namespace, and returns each block's `loader`."""
    os.chdir(folder)
    loaders = []
    for code in samples_in(page):
        exec(code, names)
        loaders.append(names.get("loader"))
    return loaders
