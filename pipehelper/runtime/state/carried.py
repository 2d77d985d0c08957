"""State that passes the rows of one call on to the next, as a cache of activations does."""


class CarriedState(Exception):
    """A step was given up and has left no trace, because its chunks would use each other's rows.

    Whoever began the step must run its batch uncut.
    """
