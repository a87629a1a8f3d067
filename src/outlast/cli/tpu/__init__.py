"""`outlast tpu`."""
