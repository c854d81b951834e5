"""The workloads in other libraries. Each module's `prepare` gives a call, or None if it has none."""
