"""How a user sees what was done, and whether it is right: `report`, `verify` and `doctor`."""
