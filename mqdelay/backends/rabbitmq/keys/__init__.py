"""The ledger on RabbitMQ itself. `backends/ledger/` explains what a ledger is.

Writers append records to a stream for each topic (`records.py`). A reader (`reader.py`) replays them through
the rules into an index of its own (`index.py`), and now and then saves the part that still matters as a
snapshot (`snapshots.py`), where the next reader starts. `stream.py` chooses the reader for each question.

A snapshot is only a cache. A message that it does not know is checked against the records themselves, so a
snapshot that is missing, half written or out of date costs time, and never a cancel.
"""
