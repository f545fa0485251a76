"""Messages in a table. `sqlite` and `postgres` each add a connection and a few words of dialect."""
