"""Find a model's layers, and the order in which its parts are used."""
