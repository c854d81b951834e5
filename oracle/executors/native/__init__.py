"""Running machine code that may be wrong, so that it harms nothing."""
