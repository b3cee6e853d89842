"""A worker: the supervisor, and what it does around its runner processes."""
