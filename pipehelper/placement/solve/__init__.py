"""Choose where to cut a model into stages, or say why no cut fits."""
