"""What a model keeps on itself between and during calls, and what that means for its chunks."""
