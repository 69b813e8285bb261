"""Sources: files are found and pinned, cut into numbered blocks, and read as tables of records."""
