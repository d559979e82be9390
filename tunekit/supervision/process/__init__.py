"""Launch, inspect and kill an attempt's processes."""
