"""Capturing what changes while data is read: random generators, attributes, snapshots."""
