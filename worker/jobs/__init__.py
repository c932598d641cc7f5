"""The job handlers: base training, increments, class retirement and evaluation."""
