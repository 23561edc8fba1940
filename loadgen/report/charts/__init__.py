"""Builds the charts of a page as plain Plotly data.

Colours are names such as @bad. The page's script resolves them for the light or the dark theme.
"""
