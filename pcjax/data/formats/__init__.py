"""One reader per file format. Each returns the stored shapes, in the file's units."""
