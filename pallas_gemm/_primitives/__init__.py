"""The JAX primitives, and their rules for differentiation, batching and sharding."""

from pallas_gemm._primitives import derivatives  # noqa: F401  Registers the rules.
