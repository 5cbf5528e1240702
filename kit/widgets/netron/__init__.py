"""A graph in Netron, as a widget or as a page."""
