"""`mqdelay plugin`: moving waiting messages out of the delayed-message plugin."""
