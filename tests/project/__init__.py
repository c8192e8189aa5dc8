"""Checks of the repository itself: its layout, its docs and its records."""
