"""The published program's names and files. No other package knows them."""
