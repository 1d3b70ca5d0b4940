"""The report: an HTML page, with its tables as Markdown, LaTeX and CSV."""
