"""Plotly figures as plain data. Colours are names, such as @bad, that the page resolves for light or dark."""
