"""A request's way through the sidecar. It starts in handler.py."""
