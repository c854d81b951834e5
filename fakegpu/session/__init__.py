"""A run of `accy emulate`, as each process of the program sees it."""
