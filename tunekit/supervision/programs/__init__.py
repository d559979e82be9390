"""Read a program's reports from its output or its files, and say what is wrong with them."""
