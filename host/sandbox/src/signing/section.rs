//! The `signature` section. It comes first in a file, and signs every byte after it.
//!
//! The library signs and verifies, but is handed only what `SignedFile::read` has accepted, for two
//! reasons. It allocates whatever length a damaged section states. And if a file was signed in
//! parts, it accepts the first parts without the last.

use std::io::Read;

use sha2::{Digest, Sha256};
use wasmsign2::{
    CustomSection, Module, Section, SignatureData, SignatureForHashes, SignedHashes, WSError,
};
use wasmtime::wasmparser::{BinaryReader, BinaryReaderError};

use super::keys::{PublicKey, SecretKey};

const NAME: &str = "signature";
/// The magic number and the version. `Source` accepts only one value for them.
const PREAMBLE_BYTES: usize = 8;
const HASH_BYTES: usize = 32;
const SIGNATURE_BYTES: usize = 64;
const MAX_KEY_ID_BYTES: usize = 32;
/// Each signature costs time for each trusted key.
const MAX_SIGNATURES: usize = 16;
const MAX_SECTION_BYTES: usize = 8 << 10;
/// The format numbers its version, WebAssembly content, SHA-256 and Ed25519 all with 1.
const SUPPORTED: u8 = 1;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    #[error("it is not signed")]
    Unsigned,
    #[error("its signature is damaged, too large, or in an unknown format")]
    Damaged,
    #[error("it has been changed since it was signed")]
    Altered,
    #[error("it has no valid signature by a trusted key")]
    OtherKey,
    #[error("it has {MAX_SIGNATURES} signatures already")]
    Full,
}

impl From<BinaryReaderError> for SignatureError {
    fn from(_: BinaryReaderError) -> Self {
        Self::Damaged
    }
}

impl From<WSError> for SignatureError {
    fn from(_: WSError) -> Self {
        Self::Damaged
    }
}

/// A file, and those of its signatures that claim to cover exactly its content.
pub(super) struct SignedFile<'a> {
    preamble: &'a [u8],
    signatures: SignatureData,
    content: &'a [u8],
}

impl<'a> SignedFile<'a> {
    pub fn read(file: &'a [u8]) -> Result<Self, SignatureError> {
        let mut reader = BinaryReader::new(file, 0);
        let preamble = reader.read_bytes(PREAMBLE_BYTES)?;
        let (id, mut section) = (reader.read_u8()?, reader.read_reader()?);
        if id != 0 || slice(&mut section)? != NAME.as_bytes() {
            return Err(SignatureError::Unsigned);
        }
        if section.bytes_remaining() > MAX_SECTION_BYTES || section.read_bytes(3)? != [SUPPORTED; 3]
        {
            return Err(SignatureError::Damaged);
        }
        let mut sets = Vec::new();
        for _ in 0..section.read_var_u32()? {
            sets.push(signed_hashes(section.read_reader()?)?);
        }
        if !section.eof() || count(&sets) > MAX_SIGNATURES {
            return Err(SignatureError::Damaged);
        }
        let content = reader.read_bytes(reader.bytes_remaining())?;
        let hash = Sha256::digest(content).to_vec();
        // The hashes of a set are of ever longer parts, so only the last is of the whole.
        sets.retain(|set| set.hashes.last() == Some(&hash));
        if sets.is_empty() {
            return Err(SignatureError::Altered);
        }
        let signatures = SignatureData {
            specification_version: SUPPORTED,
            content_type: SUPPORTED,
            hash_function: SUPPORTED,
            signed_hashes_set: sets,
        };
        Ok(Self { preamble, signatures, content })
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        let Ok(signatures) = self.signatures.serialize() else { return false };
        key.0.verify(&mut self.preamble.chain(self.content), Some(&signatures)).is_ok()
    }
}

fn count(sets: &[SignedHashes]) -> usize {
    sets.iter().map(|set| set.signatures.len()).sum()
}

fn slice<'a>(reader: &mut BinaryReader<'a>) -> Result<&'a [u8], BinaryReaderError> {
    let length = reader.read_var_u32()?;
    reader.read_bytes(length as usize)
}

/// Leaves out signatures of other algorithms, so that a file may carry those too.
fn signed_hashes(mut reader: BinaryReader<'_>) -> Result<SignedHashes, SignatureError> {
    let mut set = SignedHashes { hashes: Vec::new(), signatures: Vec::new() };
    for _ in 0..reader.read_var_u32()? {
        set.hashes.push(reader.read_bytes(HASH_BYTES)?.to_vec());
    }
    for _ in 0..reader.read_var_u32()? {
        let mut record = reader.read_reader()?;
        let (id, alg_id, signature) = (slice(&mut record)?, record.read_u8()?, slice(&mut record)?);
        if !record.eof() {
            return Err(SignatureError::Damaged);
        }
        if alg_id == SUPPORTED && signature.len() == SIGNATURE_BYTES {
            let key_id = (1..=MAX_KEY_ID_BYTES).contains(&id.len()).then(|| id.to_vec());
            set.signatures.push(SignatureForHashes { key_id, alg_id, signature: signature.into() });
        }
    }
    if reader.eof() { Ok(set) } else { Err(SignatureError::Damaged) }
}

/// The id that each signature gives for its key, if it gives one. Nothing vouches for these ids.
pub fn signing_key_ids(file: &[u8]) -> Result<Vec<Option<String>>, SignatureError> {
    let sets = SignedFile::read(file)?.signatures.signed_hashes_set;
    let signatures = sets.into_iter().flat_map(|set| set.signatures);
    Ok(signatures.map(|signature| signature.key_id.map(hex::encode)).collect())
}

/// Signs the bytes of a `Source`. Other keys' signatures stay, unless the file has changed since.
pub fn sign(file: &[u8], key: &SecretKey) -> Result<Vec<u8>, SignatureError> {
    let mut module = Module::deserialize(&mut &*file)?;
    module.sections.retain(|section| !section.is_signature_header());
    if let Ok(signed) = SignedFile::read(file) {
        if signed.is_signed_by(&key.public()) {
            return Ok(file.to_vec());
        }
        if count(&signed.signatures.signed_hashes_set) == MAX_SIGNATURES {
            return Err(SignatureError::Full);
        }
        let earlier = CustomSection::new(NAME.into(), signed.signatures.serialize()?);
        module.sections.insert(0, Section::Custom(earlier));
    }
    let (module, _) = key.0.sign_multi(module, Some(&key.public().raw_id()), false, false)?;
    let mut signed = Vec::new();
    module.serialize(&mut signed)?;
    Ok(signed)
}
