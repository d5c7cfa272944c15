"""Every Redis key and state change. Each script in `lua/` sits behind one typed function."""
