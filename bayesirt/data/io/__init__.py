"""File readers: one module for each file format or study, and the parsing that they share."""
