"""One HTML page about a batch or a comparison. It needs no other file, and no network."""
