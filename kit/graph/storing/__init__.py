"""Writing every value's shape into a file, in terms of its free axes."""
