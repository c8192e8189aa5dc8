"""Where batches come from, and how to get back to a place in them."""
