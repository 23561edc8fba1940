"""One short file for each command, which only composes the other packages."""
