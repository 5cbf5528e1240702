"""The inputs on which two sides are compared: made up, or the user's own."""
