"""What `install` and `uninstall` are made of."""
