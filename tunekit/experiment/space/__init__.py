"""A search space: the domains of its hyperparameters, and the forms in which people write them."""
