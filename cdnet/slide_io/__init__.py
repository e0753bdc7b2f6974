"""Finding slides in storage, and bringing their pixels to a stage."""
