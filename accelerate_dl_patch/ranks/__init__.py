"""Turning the batches of a source into steps that all ranks take together."""
