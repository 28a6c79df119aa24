"""The "skinny" backend."""
