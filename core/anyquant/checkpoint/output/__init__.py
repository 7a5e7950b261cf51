"""Writing the files, and moving them into place."""
