"""Who may overtake the fair order because its prompt is cached or its model is loaded."""
