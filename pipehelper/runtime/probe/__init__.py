"""What is learnt about a model by watching its chunks."""
