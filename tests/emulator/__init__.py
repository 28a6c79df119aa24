"""Runs the compiled PTX of a Mosaic kernel for SM90 or SM100 on the CPU, a warp at a time.

The interpreter runs plain twins of our PTX. This runs the PTX itself, so it sees what they cannot: decoders, register
layouts, swizzles, descriptors, arrival counts and byte counts. Copies and products happen late and warps take
turns at random, so a missing wait gives a wrong result or a deadlock. Numbers in brackets are sections of the
PTX manual. It is a model, and no proof of what hardware does.
"""
