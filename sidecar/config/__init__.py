"""From a YAML file to frozen, validated settings."""
