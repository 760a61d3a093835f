"""What a caller may use: token buckets, the debts that they can run into, and daily quotas."""
