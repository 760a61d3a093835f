"""The paths that the sidecar answers itself: status, advice, metrics, cancel and reload."""
