"""What every widget needs: layout, progress, errors, and a still for static pages."""
