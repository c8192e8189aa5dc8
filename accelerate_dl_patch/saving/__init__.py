"""Saving and loading the positions of all of a script's loaders, on whatever disks the ranks have."""
