"""Read from the training code's bytecode what Python does not tell at run time.

Every answer here is a guess, and its callers treat it as one: a wrong answer makes a trial start over, delays a
verdict or brings a message that says what to change.
"""
