"""The kernels that are not GEMMs: quantizing and routing."""
