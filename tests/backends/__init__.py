"""Tests that need an environment of their own. Their files are not named `test_*`, so only their sessions run them."""
