"""Content-keyed, write-once outputs, and the formats that they are written in."""
