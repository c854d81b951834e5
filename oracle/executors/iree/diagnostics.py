def failure(m):
    return RuntimeError(m)
