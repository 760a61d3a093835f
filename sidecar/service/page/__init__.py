"""The page at /sidecar/: its files, and what it is told."""
