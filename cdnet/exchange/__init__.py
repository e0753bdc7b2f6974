"""Reading and writing feature files in the layouts of CLAM, TRIDENT and STAMP."""
