"""The native engine, which runs a launch quickly if it can show that the launch has no fault.

Its checks are at least as strict as the reference engine's, and it reports nothing. At anything
doubtful it undoes its writes, and leaves the launch and its findings to the reference engine.
"""
