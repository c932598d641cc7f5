"""Process utilities: logging, periodic tasks, retries and network addresses."""
