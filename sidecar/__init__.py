"""A fair queue in front of Ollama. docs/architecture.md is the map."""

__version__ = "0.2.0"
