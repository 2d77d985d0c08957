"""What the runtime does around a layer or in its place, one behaviour to a file."""
