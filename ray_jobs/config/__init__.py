"""The Hydra boundary: a command line goes in, a `Recipe` and an `Execution` come out."""
