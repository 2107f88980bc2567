"""The FX passes that belong to no op family. `order` lists every pass."""
