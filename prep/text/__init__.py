"""Text steps: from a table of records to documents, each kept or dropped under a named reason."""
