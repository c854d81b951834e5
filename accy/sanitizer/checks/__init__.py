"""One module for each kind of fault. `Memory` shows every access to those that concern it."""
