"""What Ollama's three APIs look like on the wire. Pure functions and tables."""
