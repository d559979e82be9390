"""Run the `fit` of Keras 3 as a trial. No module here imports Keras, which fixes its backend as it is imported."""
