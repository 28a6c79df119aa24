"""Every use of JAX's private names, split so that a change in one part of JAX breaks only the code that needs it."""
