"""The write and publish steps, and what reads a finished output."""
