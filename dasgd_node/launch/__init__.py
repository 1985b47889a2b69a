"""Every peer on one machine: as processes over gRPC, or as threads in one process."""
