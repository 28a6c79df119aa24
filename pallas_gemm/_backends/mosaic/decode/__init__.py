"""Turns quantized weights and their scales into operands of the tensor cores."""
