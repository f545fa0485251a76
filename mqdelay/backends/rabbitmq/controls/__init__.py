"""Pauses and leads, in quorum queues."""
