"""The inputs of a case, either given by the user or generated."""
