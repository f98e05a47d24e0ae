"""Settings, errors, the object store, gRPC plumbing and the stored schemas."""
