"""What the kit knows of each converter."""
