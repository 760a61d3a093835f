"""How an answer that was cut off is asked for again, and joined to what its client already has."""
