"""What runs jobs: the supervisor, its intake, the runner processes, Job, and the MongoDB import."""
