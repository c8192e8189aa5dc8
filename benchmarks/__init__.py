"""Run with `nox -s bench`."""
