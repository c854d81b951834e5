"""Symbolic indices, and the loads and stores that they become."""
