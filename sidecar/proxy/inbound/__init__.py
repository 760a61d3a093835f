"""What comes from the client: who it is, whether it may ask, and its body."""
