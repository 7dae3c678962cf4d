"""Evaluates jaxprs with NumPy. It knows no cache and no process."""
