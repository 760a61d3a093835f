"""The log. Prompts, answers and keys never reach it."""
