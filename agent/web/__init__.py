"""What staff use: the console, the HTTP API, exports, and plain words for decisions."""
