"""The public functions. They check their arguments, and bring them into one form."""
