"""The only code that touches private JAX, or that differs by JAX version."""
