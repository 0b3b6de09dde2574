//! Compiles kubelet's protocols, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let protocols =
        protox::compile(["registration.proto", "dra.proto", "health.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(protocols)?)
}
