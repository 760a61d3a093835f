"""How long a request will wait, and in which order the queue will be served."""
