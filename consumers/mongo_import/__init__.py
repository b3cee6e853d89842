"""The MongoDB import: three handlers (`steps`) and what they are made of."""
