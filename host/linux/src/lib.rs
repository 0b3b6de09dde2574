//! Everything that Hostler asks of the kernel and of NVIDIA's library.

pub mod nvml;
