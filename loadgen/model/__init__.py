"""The typed values that the packages hand each other. Those that are stored are the format itself."""
