"""The interpreter: kernel IR on NumPy lanes, always sanitized."""
