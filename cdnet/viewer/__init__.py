"""`cdnet view`: pages on loopback that show a store's runs, their slides, and where a model looked."""
