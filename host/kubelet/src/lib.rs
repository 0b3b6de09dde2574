//! Speaks kubelet's protocols.
