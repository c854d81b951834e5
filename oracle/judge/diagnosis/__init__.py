"""Explaining a wrong result: the element, its cause, and the stage and op at fault."""
