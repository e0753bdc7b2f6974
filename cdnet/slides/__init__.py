"""Finding slides, choosing their tiles and reading them."""
