"""Devices, and the executables that run plans on them."""
