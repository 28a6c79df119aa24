"""How warps hand stages and tiles to one another."""
