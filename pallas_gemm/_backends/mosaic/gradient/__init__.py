"""The weight gradient on SM90 and SM100.

It is a batched product with an entry for each expert, whose K is that expert's rows. So it has the tiles, rings
and stores of the chip's own kernel, and differs in what a stage loads and in how many stages a tile has.
"""
