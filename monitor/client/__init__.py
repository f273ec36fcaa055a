"""The client with which a serving process logs its predictions and outcomes.

This package imports only the standard library, and kafka-python if it is asked to send to Kafka.
"""
