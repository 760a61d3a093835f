"""General containers that keep the cost of a request logarithmic and memory bounded."""
