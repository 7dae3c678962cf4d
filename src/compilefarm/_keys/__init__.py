"""Keys: what a job's executable depends on, found without tracing it."""
