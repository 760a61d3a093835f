"""What is on the GPU, whether there is room for more, and who gives way when there is none."""
