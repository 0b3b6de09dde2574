//! The CNCF's layout for WebAssembly: a manifest, a config, and one layer that is the component.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::json;
use wasmparser::{BinaryReaderError, Parser, Payload};

use crate::digest::Digest;
use crate::error::{Error, quoted};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.wasm.config.v0+json";
const LAYER_TYPE: &str = "application/wasm";
/// What tools wrote before the CNCF settled on a layout.
const OLDER_LAYER_TYPES: [&str; 2] = [
    "application/vnd.wasm.content.layer.v1+wasm",
    "application/vnd.module.wasm.content.layer.v1+wasm",
];

/// A plugin to push, and what a registry should show about it.
pub struct Component<'a> {
    pub bytes: &'a [u8],
    pub name: &'a str,
    pub version: &'a str,
    pub description: &'a str,
    pub created: SystemTime,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
}

impl Descriptor {
    fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self { media_type: media_type.into(), digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

impl Component<'_> {
    pub(crate) fn config(&self) -> Result<Vec<u8>, Error> {
        let names = imports_and_exports(self.bytes);
        let (imports, exports) = names.map_err(|it| Error::NotAComponent(quoted(it.message())))?;
        let created = humantime::format_rfc3339_seconds(self.created.max(SystemTime::UNIX_EPOCH));
        let config = json!({
            "created": created.to_string(),
            "architecture": "wasm",
            "os": "wasip2",
            "layerDigests": [Digest::of(self.bytes)],
            "component": { "imports": imports, "exports": exports },
        });
        Ok(config.to_string().into())
    }

    pub(crate) fn manifest(&self, config: &[u8]) -> Vec<u8> {
        let mut layer = json!(Descriptor::of(LAYER_TYPE, self.bytes));
        // `oras pull` writes only the layers that have a file's name.
        layer["annotations"] =
            json!({ "org.opencontainers.image.title": format!("{}.wasm", self.name) });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": Descriptor::of(CONFIG_TYPE, config),
            "layers": [layer],
            "annotations": {
                "org.opencontainers.image.version": self.version,
                "org.opencontainers.image.description": self.description,
            },
        });
        manifest.to_string().into()
    }
}

fn imports_and_exports(component: &[u8]) -> Result<(Vec<&str>, Vec<&str>), BinaryReaderError> {
    let (mut imports, mut exports) = (Vec::new(), Vec::new());
    let mut depth = 0_usize;
    for payload in Parser::new(0).parse_all(component) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                for import in section {
                    imports.push(import?.name.name);
                }
            }
            Payload::ComponentExportSection(section) if depth == 1 => {
                for export in section {
                    exports.push(export?.name.name);
                }
            }
            _ => {}
        }
    }
    Ok((imports, exports))
}

/// Finds the component in a manifest. Other layers, such as a README, are ignored.
pub fn component_layer(manifest: &[u8]) -> Result<Descriptor, Error> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Option<Vec<Descriptor>>,
    }
    let unreadable = |error: serde_json::Error| {
        Error::Protocol(format!("its manifest is invalid: {}", quoted(&error.to_string())))
    };
    let Some(layers) = serde_json::from_slice::<Manifest>(manifest).map_err(unreadable)?.layers
    else {
        return Err(Error::NotAComponent("it has no layers, and may be an index of images".into()));
    };
    let (mut components, others): (Vec<_>, Vec<_>) = layers.into_iter().partition(|layer| {
        layer.media_type == LAYER_TYPE || OLDER_LAYER_TYPES.contains(&layer.media_type.as_str())
    });
    let why = match (components.pop(), others.first()) {
        (Some(only), _) if components.is_empty() => return Ok(only),
        (Some(_), _) => format!("it has more than one layer of the type {LAYER_TYPE}"),
        (None, Some(other)) => {
            format!("its layer has the type {}, not {LAYER_TYPE}", quoted(&other.media_type))
        }
        (None, None) => "it has no layers".into(),
    };
    Err(Error::NotAComponent(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer_among(types: &[&str]) -> Result<String, String> {
        let layers = Vec::from_iter(types.iter().map(|it| Descriptor::of(it, b"")));
        let found = component_layer(json!({ "layers": layers }).to_string().as_bytes());
        found.map(|layer| layer.media_type).map_err(|error| error.to_string())
    }

    #[test]
    fn exactly_one_layer_must_be_a_component() {
        assert_eq!(layer_among(&["text/markdown", LAYER_TYPE]).unwrap(), LAYER_TYPE);
        assert_eq!(layer_among(&[OLDER_LAYER_TYPES[0]]).unwrap(), OLDER_LAYER_TYPES[0]);
        assert!(layer_among(&[LAYER_TYPE, LAYER_TYPE]).unwrap_err().contains("more than one"));
        assert!(layer_among(&["a\x1b[2J"]).unwrap_err().contains(r"the type a\u{1b}[2J, not"));
        assert!(layer_among(&[]).unwrap_err().contains("no layers"));
        let index = component_layer(br#"{"manifests": []}"#).unwrap_err();
        assert!(index.to_string().contains("an index of images"));
    }

    #[test]
    fn layer_whose_digest_is_a_path_is_refused() {
        let manifest = json!({"layers": [{"mediaType": LAYER_TYPE, "digest": "../x", "size": 1}]});
        let error = component_layer(manifest.to_string().as_bytes()).unwrap_err();
        assert!(error.to_string().contains("64 hex digits"), "{error}");
    }
}
