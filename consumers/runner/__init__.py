"""A runner: the process that claims slices, runs their jobs and records the outcomes."""
