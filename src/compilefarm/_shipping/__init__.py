"""Functions out to a worker, and the parent's own objects back."""
