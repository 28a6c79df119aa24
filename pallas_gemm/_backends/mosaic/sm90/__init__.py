"""The "hopper" backend."""
