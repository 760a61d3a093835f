"""What goes to the client: headers, fillers while it waits, the answer, or a refusal."""
