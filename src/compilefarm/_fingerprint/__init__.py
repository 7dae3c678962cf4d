"""The walk: a digest of all that a function can reach, found without tracing it."""
