"""From raw BSON to the values of columns."""
