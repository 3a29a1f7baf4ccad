"""What analyses see of any model: its layout, sites, graph of writers and readers, and runs."""
