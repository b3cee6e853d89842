"""What puts messages on the bus: publish, token lists, routes, re-encoding, the relay and replay."""
