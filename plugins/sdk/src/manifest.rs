//! Embeds the manifest, so that one digest covers a plugin's code and its requests.

/// Embeds the plugin's manifest, which is TOML. Use it once.
///
/// ```
/// hostler_sdk::manifest!(
///     r#"
///     name = "acme"
///     version = "1.0.0"
///
///     [capabilities]
///     nodes = ["/dev/acmectl"]
///     "#
/// );
/// ```
#[macro_export]
macro_rules! manifest {
    ($toml:expr) => {
        #[allow(unsafe_code)]
        const _: () = {
            const TOML: &str = $toml;
            #[cfg_attr(target_arch = "wasm32", unsafe(link_section = "hostler-manifest"))]
            #[allow(dead_code)]
            static MANIFEST: [u8; TOML.len()] = $crate::section_bytes(TOML);
        };
    };
}

/// A custom section must be an array, not a reference to one.
pub const fn section_bytes<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(text.as_bytes());
    bytes
}
