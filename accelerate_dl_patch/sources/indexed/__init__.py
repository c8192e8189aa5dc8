"""Map-style data: its order, and dealing that to the ranks."""
