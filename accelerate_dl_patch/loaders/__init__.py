"""The loaders that users iterate."""
