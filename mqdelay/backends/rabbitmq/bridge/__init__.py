"""`mqdelay bridge`: honouring `x-delay` on a broker that has no plugin."""
