"""Every option, once. The flags and the Python keywords both come from here, and are parsed once."""
