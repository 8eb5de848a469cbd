"""The mesh, and running per-processor programs on local devices."""
