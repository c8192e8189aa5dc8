"""Putting the replacements in place, and taking them out again."""
