"""Takes each job along the first route that is safe."""
