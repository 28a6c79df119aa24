"""Builds, keeps and calls the C++ of the folder ffi/, for the backends that are written in it."""
