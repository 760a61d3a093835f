"""The server that runs the models: talking to it, what it has installed, and whether it is there."""
