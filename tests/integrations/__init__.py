"""The files `*_runs.py` need an environment of their own. pytest does not look for them; their nox sessions do."""
