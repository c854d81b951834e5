"""NVIDIA Tile IR, version 13.3: a tile record as its text, as its bytecode, and assembled.

The format is that of the public repository NVIDIA/cuda-tile.
"""
