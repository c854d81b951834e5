"""Enclosures of the ops that move and combine the elements of tensors."""
