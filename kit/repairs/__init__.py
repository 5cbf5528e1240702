"""`fix`: drafts of a repaired file, and their verification. No torch."""
