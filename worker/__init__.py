"""The worker, which claims jobs from the registry and runs them."""
