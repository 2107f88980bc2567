"""What any part may use, and what knows nothing of graphs: errors, options, the cache, the C++ compiler."""
