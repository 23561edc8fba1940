"""How often a verdict is wrong, on servers whose truth is known."""
