"""What runs before accy's other packages are imported: the command and the pytest plugin.

A user's project may have its own `oracle`, `properties` or `reports`, so the entry points cannot
live there. Nor can they live in `accy`, whose import loads NumPy and the compiler.
"""
