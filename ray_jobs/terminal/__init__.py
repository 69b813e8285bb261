"""What the user sees. Results go to standard output; progress, warnings and errors to standard error."""
