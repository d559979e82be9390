"""The socket between each supervisor and the driver."""
