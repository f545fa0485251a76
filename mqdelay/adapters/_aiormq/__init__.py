"""The adapters' driver for aiormq, the library under aio-pika."""
