"""Key records in RabbitMQ streams."""
