"""Delayed publishing on a connection that your program already holds: see `aio_pika` and `pika`."""
