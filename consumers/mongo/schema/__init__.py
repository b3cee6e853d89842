"""Which columns and tables the documents become."""
