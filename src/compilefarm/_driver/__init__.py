"""Takes each job through the steps, along the first route that is safe."""
