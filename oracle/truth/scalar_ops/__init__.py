"""Enclosures of the elementwise ops, on arrays."""
