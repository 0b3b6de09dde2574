//! Reads a plugin's manifest and exports, without compiling or running any of it.

use std::borrow::Cow;
use std::fmt;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use wasmtime::wasmparser::{BinaryReaderError, Parser, Payload};

use crate::signing::{Signer, TrustedKeys, Untrusted};
use crate::text::sanitised;
use crate::{LoadError, Manifest, foreign_imports, wit};

const MAX_MIB: u64 = 64;
const MANIFEST_SECTION: &str = "hostler-manifest";
/// Each bundled plugin's name, its digest, and a component with only its imports, exports and
/// manifest. `build.rs` makes them.
const OUTLINES: &[(&str, &str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/outlines.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Interface {
    Discovery,
    Health,
    Recovery,
    LeaseCleanUp,
    Partitioning,
    Placement,
    Ordering,
    Admission,
}

impl Interface {
    pub const ALL: [Self; 8] = [
        Self::Discovery,
        Self::Health,
        Self::Recovery,
        Self::LeaseCleanUp,
        Self::Partitioning,
        Self::Placement,
        Self::Ordering,
        Self::Admission,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Discovery => "discovery",
            Self::Health => "health",
            Self::Recovery => "recovery",
            Self::LeaseCleanUp => "lease-clean-up",
            Self::Partitioning => "partitioning",
            Self::Placement => "placement",
            Self::Ordering => "ordering",
            Self::Admission => "admission",
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The file is read once, so what is hashed and verified is what is compiled.
pub struct Source {
    pub(crate) bytes: Cow<'static, [u8]>,
    pub(crate) bundled: bool,
    pub(crate) manifest: Manifest,
    pub(crate) digest: String,
    pub(crate) exports: Vec<Interface>,
    pub(crate) signers: Vec<Signer>,
    wit_version: String,
}

impl Source {
    pub const MAX_BYTES: u64 = MAX_MIB << 20;

    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let unreadable = |cause| LoadError::Unreadable { path: path.to_owned(), cause };
        let too_large = || LoadError::TooLarge { path: path.to_owned(), limit_mib: MAX_MIB };
        // Opening a pipe would otherwise wait for a writer.
        let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
        let file = OpenOptions::new().read(true).custom_flags(flags).open(path);
        let file = file.map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(unreadable(io::Error::other("it is not a regular file")));
        }
        if metadata.len() > MAX_MIB << 20 {
            return Err(too_large());
        }
        // It may still be growing.
        let mut bytes = Vec::new();
        file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        if bytes.len() as u64 > MAX_MIB << 20 {
            return Err(too_large());
        }
        Self::parse(bytes.into(), false)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, LoadError> {
        if bytes.len() as u64 > Self::MAX_BYTES {
            return Err(LoadError::TooLarge { path: "it".into(), limit_mib: MAX_MIB });
        }
        Self::parse(bytes.into(), false)
    }

    /// Checks the signature on these very bytes, if a key is named for the plugin.
    pub fn verified(self, keys: &TrustedKeys) -> Result<Self, Untrusted> {
        Ok(Self { signers: keys.verify(&self.manifest.name, &self.bytes)?, ..self })
    }

    /// The trusted keys whose signatures were [verified](Self::verified).
    pub fn signers(&self) -> &[Signer] {
        &self.signers
    }

    pub fn is_bundled(&self) -> bool {
        self.bundled
    }

    /// A component from [`BUNDLED`](crate::BUNDLED). It is granted what its manifest asks for.
    /// Its bytes are not read, so their pages stay on the disk until it is compiled.
    pub fn bundled(bytes: &'static [u8]) -> Result<Self, LoadError> {
        let name = crate::BUNDLED.iter().find(|it| std::ptr::eq(it.1, bytes)).map(|it| it.0);
        let outlined = OUTLINES.iter().find(|it| Some(it.0) == name);
        let &(_, digest, outline) = outlined.ok_or(LoadError::NoManifest)?;
        Ok(Self {
            bytes: bytes.into(),
            digest: digest.into(),
            ..Self::parse(outline.into(), true)?
        })
    }

    /// What was hashed.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn exports(&self) -> &[Interface] {
        &self.exports
    }

    /// The version of `hostler:plugin` that it was built for.
    pub fn wit_version(&self) -> &str {
        &self.wit_version
    }

    /// The file's SHA-256, as `sha256sum` prints it.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    fn parse(bytes: Cow<'static, [u8]>, bundled: bool) -> Result<Self, LoadError> {
        if Parser::is_core_wasm(&bytes) {
            return Err(foreign_imports::of_core_module(&bytes));
        }
        if !Parser::is_component(&bytes) {
            return Err(LoadError::Malformed("it does not start like one".into()));
        }
        let sections =
            Sections::of(&bytes).map_err(|e| LoadError::Malformed(sanitised(e.message())))?;
        if let Some(version) = sections.incompatible {
            return Err(LoadError::Incompatible { built_for: sanitised(version) });
        }
        sections.imported.iter().try_for_each(|name| foreign_imports::check(name))?;
        let manifest = match (sections.manifest, sections.manifests) {
            (Some(section), 1) => Manifest::parse(section)?,
            (Some(_), _) => return Err(LoadError::Manifest("there is more than one".into())),
            (None, _) => return Err(LoadError::NoManifest),
        };
        let (mut exports, wit_version) = (sections.exports, sanitised(sections.version));
        exports.sort();
        if exports.is_empty() {
            return Err(LoadError::NoExports);
        }
        let digest = format!("{:x}", Sha256::digest(&bytes));
        Ok(Self { bytes, bundled, manifest, digest, exports, signers: Vec::new(), wit_version })
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("manifest", &self.manifest).finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Sections<'a> {
    manifest: Option<&'a [u8]>,
    manifests: usize,
    /// The full name of each of the component's imports.
    imported: Vec<&'a str>,
    exports: Vec<Interface>,
    /// The version of `hostler:plugin` in the last name that has one, which is an export's.
    version: &'a str,
    /// A version of our package that it uses and this host does not have.
    incompatible: Option<&'a str>,
}

impl<'a> Sections<'a> {
    fn of(bytes: &'a [u8]) -> Result<Self, BinaryReaderError> {
        let mut sections = Self::default();
        let mut depth = 0_usize;
        for payload in Parser::new(0).parse_all(bytes) {
            match payload? {
                Payload::Version { .. } => depth += 1,
                Payload::End(_) => depth -= 1,
                // A compiler leaves it in the core module, a later tool on the component.
                Payload::CustomSection(section) if section.name() == MANIFEST_SECTION => {
                    sections.manifest = Some(section.data());
                    sections.manifests += 1;
                }
                Payload::ComponentImportSection(imports) if depth == 1 => {
                    for import in imports {
                        let name = import?.name.name;
                        sections.imported.push(name);
                        sections.interface_in(name);
                    }
                }
                Payload::ComponentExportSection(exports) if depth == 1 => {
                    for export in exports {
                        let name = sections.interface_in(export?.name.name);
                        let known = Interface::ALL.into_iter().find(|i| Some(i.name()) == name);
                        sections.exports.extend(known);
                    }
                }
                _ => {}
            }
        }
        Ok(sections)
    }

    /// The interface in a name like `hostler:plugin/health@1.0.0`, whose version is noted.
    fn interface_in(&mut self, name: &'a str) -> Option<&'a str> {
        let rest = name.strip_prefix("hostler:plugin/")?;
        let (interface, version) = rest.split_once('@').unwrap_or((rest, "without a version"));
        self.version = version;
        if version.split('.').next() != wit::VERSION.split('.').next() {
            self.incompatible = Some(version);
        }
        Some(interface)
    }
}
