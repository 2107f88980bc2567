"""Holds what any part may use: errors, options, the log, the cache and the C++ compiler."""
