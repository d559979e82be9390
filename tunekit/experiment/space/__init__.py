"""This package has the search space: the domains of its hyperparameters, and the forms in which people write them.

A *draw* is what a sampler picks from a domain: a number, or the label of a choice. Draws fit into the journal, and a
`Space` turns them into the config that the training code gets.
"""
