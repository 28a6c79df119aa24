"""The "blackwell" backend."""
