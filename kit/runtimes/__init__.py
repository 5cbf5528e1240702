"""Things that turn input arrays into output arrays. No torch."""
