"""Executors: the devices and compilers whose results are judged.

To add one, implement `interface.Executor` in a folder beside `xla`, and name it in `registry`.
"""
