"""Lets an editable install find this folder as `sidecar.systemd`."""
