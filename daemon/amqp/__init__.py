"""Connections to RabbitMQ. No other package imports pika."""
