"""Who runs when: the order of turns, the threads that take them, and cancelling."""
