"""What a request will cost, learned from those that ran."""
