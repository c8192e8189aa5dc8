"""Iterable datasets: reading them, and getting back to a place in them."""
