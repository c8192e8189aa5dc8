"""The position, its format and its files."""
