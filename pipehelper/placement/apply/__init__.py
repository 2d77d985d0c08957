"""Put a model's tensors where its plan says."""
