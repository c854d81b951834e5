"""From a program to a plan, and from a kernel to code, in named stages."""
