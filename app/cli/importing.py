def import_command() -> None:
    """Import a MongoDB collection."""
