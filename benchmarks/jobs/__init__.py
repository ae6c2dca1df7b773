"""What runs inside the measured processes. A job is a function from JSON arguments to a JSON object."""
