"""Version 1 of the gRPC contracts, with their generated stubs."""
