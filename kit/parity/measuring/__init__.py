"""How far two outputs are apart, and how far they may be."""
