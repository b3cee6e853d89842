"""Reading the files that users bring: archives, encodings, chunks and rows."""
