"""The cache on disk. `entry`, `store`, `locks` and `eviction` import no JAX and unpickle nothing."""
