"""Getting the course to its students: copies, links, JupyterLab and the set-up check."""
