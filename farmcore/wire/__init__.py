"""What travels: messages, the sealed channel, pickles and code."""
