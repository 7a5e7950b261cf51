"""Writing an output's files in a resumable workspace, and moving them safely into place."""
