"""A bundle in the form that another program serves it from."""
