"""The JAX primitives, and their rules for differentiation, batching and sharding."""
