"""One column of any library, read into plain arrays."""
