"""The parts of the pytest plugin that need the oracle. Its hooks are in `accy_startup.plugin`."""
