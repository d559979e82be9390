"""An attempt's processes as its supervisor sees them from outside: launch, measure, inspect and kill them."""
