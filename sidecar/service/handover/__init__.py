"""Carries the clients that wait from one process to the next, when systemd restarts the service."""
