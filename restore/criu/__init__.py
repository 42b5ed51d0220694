"""CRIU: calling the program, and reading and editing its image files."""
