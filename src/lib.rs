//! Pinned, device and scratch memory pools for cudarc.
