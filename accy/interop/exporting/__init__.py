"""What the writers of other formats share: the trace, and compositions of ops that they lack."""
