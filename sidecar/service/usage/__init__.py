"""What was used, summed for each day, caller and model, and kept in a file."""
