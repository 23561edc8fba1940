"""One module or package for each command. `table.py` lists those that send load."""
