"""From bags of features to slide predictions, and how far to trust them."""
