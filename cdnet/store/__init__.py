"""Storage in folders and buckets, the cache of outputs that is kept there, and the formats of those outputs."""
