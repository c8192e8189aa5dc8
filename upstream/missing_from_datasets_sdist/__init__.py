"""The sdist ships its tests without their package and helpers. These files are no part of the patch."""
