"""Putting the replacements in place, and taking them out again.

registry.py      `apply`, `revert` and `status`
table.py         every name that is replaced, and by what
accelerator.py   the replacements that are too small for a home of their own
announcement.py  the line that says that the patch is active
imports.py       waiting for an optional library to be imported
versions.py      what is installed, and what is tested
"""
