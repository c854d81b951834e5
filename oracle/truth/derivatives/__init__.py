"""The true derivatives of a program, against which its transforms are checked."""
