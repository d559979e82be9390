"""Results, tables and displays, all read from the journal."""
