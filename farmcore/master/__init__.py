"""The master: decisions without I/O, and the one loop that does the I/O."""
