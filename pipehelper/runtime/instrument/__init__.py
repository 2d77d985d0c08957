"""What is put on the model, and what that does when the model is called without its pipeline."""
