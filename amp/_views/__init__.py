"""Ways to look at a rewrite: tables, text, JSON, DOT, SVG and the HTML page."""
