"""What an operator sees and touches: the server, its log, metrics, status, reloads and stored usage."""
