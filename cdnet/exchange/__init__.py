"""Feature files as CLAM, TRIDENT and STAMP lay them out."""
