"""NVIDIA Tile IR, version 13.3: a tile record as its text and as its bytecode.

The format is that of the public repository NVIDIA/cuda-tile.
"""
