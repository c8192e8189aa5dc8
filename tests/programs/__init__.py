"""Checks that need an environment or more time than the test suite has. Each has a nox session."""
