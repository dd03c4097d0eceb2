def embeddings_of(runner, image, resolution=None):
    """One image, through both of an encoder's stages."""
    [rows] = runner.embed([runner.pixels(image, resolution)])
    return rows
