"""What each call of a `Pipeline` does with the runtime. Private."""
