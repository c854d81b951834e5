"""Benchmarks. Each times accy beside its peers in one run, and checks every answer."""
