"""A summary as terminal text, HTML, Markdown, CSV, JUnit or a reproducer."""
