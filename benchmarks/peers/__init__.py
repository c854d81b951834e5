"""The workloads in other libraries. Each module's `prepare` gives a call, if it has one."""
