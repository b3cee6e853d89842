"""Messages, the project file and errors: models and pure functions, with no I/O."""
