"""The six steps: key, look up, trace, compile, accept and load. None knows in which thread or process it runs."""
