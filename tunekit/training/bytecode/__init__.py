"""Read from the training code's bytecode what Python does not tell at run time.

Every answer here is a guess. Each module says to which side it errs, and what a wrong answer costs.
"""
