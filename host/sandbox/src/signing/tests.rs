use SignatureError::{Altered, Damaged, Full, OtherKey, Unsigned};
use base64::prelude::{BASE64_STANDARD, Engine};
use hostler_test_support::fuzz;
use wasmsign2::{CustomSection, Module, Section};

use super::*;

/// A component with two custom sections, `a` and `b`.
const FILE: &[u8] = b"\0asm\x0d\0\x01\0\0\x05\x01aone\0\x05\x01btwo";

fn trusting(key: &SecretKey, plugins: &str) -> TrustedKeys {
    toml::from_str(&format!("acme = {{ key = '{}', plugins = [{plugins}] }}", key.public()))
        .unwrap()
}

fn problem(key: &SecretKey, file: &[u8]) -> Option<SignatureError> {
    trusting(key, "'acme'").verify("acme", file).err().map(|untrusted| untrusted.problem)
}

fn edited(file: &[u8], edit: impl FnOnce(&mut Vec<Section>)) -> Vec<u8> {
    let (mut module, mut bytes) = (Module::deserialize(&mut &*file).unwrap(), Vec::new());
    edit(&mut module.sections);
    module.serialize(&mut bytes).unwrap();
    bytes
}

fn custom(name: &str, payload: &[u8]) -> Section {
    Section::Custom(CustomSection::new(name.into(), payload.into()))
}

#[test]
fn key_binds_only_the_names_that_it_is_trusted_for() {
    let key = SecretKey::generate();
    let keys = trusting(&key, "'acme', 'acme-*'");
    let is_bound = |name| keys.verify(name, FILE).is_err();
    assert_eq!(["acme", "acme-fan", "acme2", "zeta"].map(is_bound), [true, true, false, false]);
    let signed = sign(FILE, &key).unwrap();
    assert_eq!(keys.verify("acme", &signed).unwrap()[0].name, "acme");
    assert_eq!(keys.verify("zeta", &signed).unwrap(), []);
    assert_eq!(problem(&key, FILE), Some(Unsigned));
    assert_eq!(problem(&SecretKey::generate(), &signed), Some(OtherKey));
}

#[test]
fn signature_by_the_wasmsign2_program_is_verified() {
    // What `wasmsign2 sign` 0.2.8 made of `FILE`, with a key from `wasmsign2 keygen`.
    let file = "AGFzbQ0AAQAAgQEJc2lnbmF0dXJlAQEBAXIBLhKqGv8880E+pb4e8rtsULXFxSQrs/ZBQYLVH+1uhHgBTwzI\
                0lb7JuRomArCrn0BQAAQHYBvQMfN9t0cAQyuIu8pb4fx5I4EwBgq6EikVfVbYYT7VYs+z3Wnp544rgHg+V4g\
                vvJp2S5uzxo85sDrWwsABQFhb25lAAUBYnR3bw==";
    let file = BASE64_STANDARD.decode(file).unwrap();
    let key: PublicKey = "Ab3pAQNqt7tOcVrkjwCRmxtU/DO+Fr+AAoEQ6X4ZnV8B".parse().unwrap();
    assert!(section::SignedFile::read(&file).unwrap().is_signed_by(&key));
    assert_eq!(signing_key_ids(&file).unwrap(), [Some(key.id())]);
}

#[test]
fn only_the_preamble_and_the_key_id_can_change_unnoticed() {
    let key = SecretKey::generate();
    let (signed, id) = (sign(FILE, &key).unwrap(), key.public().raw_id());
    let id_at = signed.windows(id.len()).position(|bytes| bytes == id).unwrap();
    for at in (8..signed.len()).filter(|at| !(id_at..id_at + id.len()).contains(at)) {
        for mask in [0x01, 0x80] {
            let mut changed = signed.clone();
            changed[at] ^= mask;
            assert!(problem(&key, &changed).is_some(), "byte {at}");
        }
        assert!(problem(&key, &signed[..at]).is_some(), "cut at {at}");
    }
}

#[test]
fn no_section_can_be_added_anywhere() {
    let key = SecretKey::generate();
    let signed = sign(FILE, &key).unwrap();
    for name in ["other", "signature", "signature_delimiter"] {
        for at in 0..=3 {
            let longer = edited(&signed, |sections| sections.insert(at, custom(name, &[0; 16])));
            assert!(problem(&key, &longer).is_some(), "{name} at {at}");
        }
    }
}

#[test]
fn file_that_was_signed_in_parts_is_accepted_only_whole() {
    let key = SecretKey::generate();
    let parts = edited(FILE, |all| all.insert(1, custom("signature_delimiter", &[0; 16])));
    let signed = sign(&parts, &key).unwrap();
    assert_eq!(problem(&key, &signed), None);
    let first_part = edited(&signed, |sections| drop(sections.pop()));
    assert!(key.public().0.verify(&mut &first_part[..], None).is_ok(), "the library takes it");
    assert_eq!(problem(&key, &first_part), Some(Altered));
}

#[test]
fn absurd_lengths_and_counts_are_refused() {
    let huge = [0xff, 0xff, 0xff, 0xff, 0x0f];
    for start in [&[1, 1, 1][..], &[1, 1, 1, 1], &[1, 1, 1, 1, 5], &[1, 1, 1, 1, 7, 0, 1]] {
        let file = edited(FILE, |all| all.insert(0, custom("signature", &[start, &huge].concat())));
        assert_eq!(signing_key_ids(&file), Err(Damaged));
        let key = SecretKey::generate();
        assert_eq!(problem(&key, &sign(&file, &key).unwrap()), None);
    }
}

#[test]
fn signing_again_keeps_the_signatures_that_still_hold() {
    let [vendor, site] = [SecretKey::generate(), SecretKey::generate()];
    let both = sign(&sign(FILE, &vendor).unwrap(), &site).unwrap();
    assert_eq!((problem(&vendor, &both), problem(&site, &both)), (None, None));
    assert_eq!(sign(&both, &vendor).unwrap(), both);

    let changed = sign(&edited(&both, |all| all.push(custom("c", b""))), &site).unwrap();
    assert_eq!(signing_key_ids(&changed).unwrap(), [Some(site.public().id())]);

    let add = |file: Vec<u8>, _| sign(&file, &SecretKey::generate());
    let full = (2..16).try_fold(both, add).unwrap();
    assert_eq!((problem(&vendor, &full), add(full, 0)), (None, Err(Full)));
}

#[test]
fn running_plugin_stays_while_one_of_its_signers_is_trusted() {
    let key = SecretKey::generate();
    let signers = trusting(&key, "'*'").verify("acme", &sign(FILE, &key).unwrap()).unwrap();
    assert!(trusting(&key, "'acme'").still_accept("acme", &signers));
    assert!(TrustedKeys::default().still_accept("acme", &signers));
    assert!(!trusting(&SecretKey::generate(), "'acme'").still_accept("acme", &signers));
    assert!(!trusting(&key, "'acme'").still_accept("acme", &[]));
}

#[test]
fn keys_are_read_in_each_encoding_and_never_as_the_other_half() {
    let key = SecretKey::generate();
    let public = key.public();
    let text = format!(" {public}\r\n").into_bytes();
    for bytes in [public.to_bytes(), public.0.to_der(), public.0.to_pem().into_bytes(), text] {
        assert_eq!(PublicKey::from_bytes(&bytes).as_ref(), Ok(&public));
        assert_eq!(SecretKey::from_bytes(&bytes).err(), Some(KeyError::Public));
    }
    for bytes in [key.to_bytes(), key.0.to_der(), key.0.to_pem().into_bytes()] {
        assert_eq!(SecretKey::from_bytes(&bytes).unwrap().public(), public);
        assert_eq!(PublicKey::from_bytes(&bytes), Err(KeyError::Private));
    }
    let mut mismatched = key.to_bytes();
    mismatched[40] ^= 1;
    assert_eq!(SecretKey::from_bytes(&mismatched).err(), Some(KeyError::NotPrivate));
    // Anybody could sign for this point of small order.
    let weak = [&[1, 1][..], &[0; 31]].concat();
    assert_eq!(PublicKey::from_bytes(&weak), Err(KeyError::NotPublic));
}

#[test]
fn fuzzing_a_signed_file_verifies_only_with_the_content_that_was_signed() {
    let (key, other) = (SecretKey::generate(), SecretKey::generate());
    let (keys, signed) = (trusting(&key, "'acme'"), sign(FILE, &key).unwrap());
    fuzz::run(&[sign(&signed, &other).unwrap(), signed], |mutant| {
        let is_readable = signing_key_ids(&mutant.bytes).is_ok();
        if keys.verify("acme", &mutant.bytes).is_ok() {
            assert!(is_readable && mutant.bytes.ends_with(&FILE[8..]));
        }
        is_readable
    });
}

#[test]
fn fuzzing_a_public_key_reads_back_and_is_never_a_private_one() {
    let key = SecretKey::generate();
    let public = key.public();
    let examples = [public.to_bytes(), public.to_string().into(), key.to_bytes()];
    let pem = [public.0.to_pem(), key.0.to_pem()].map(String::into_bytes);
    fuzz::run(&[&examples[..], &pem].concat(), |mutant| {
        let is_private = SecretKey::from_bytes(&mutant.bytes).is_ok();
        let Ok(public) = PublicKey::from_bytes(&mutant.bytes) else { return is_private };
        assert!(!is_private);
        assert_eq!(public.to_string().parse::<PublicKey>().unwrap().id(), public.id());
        true
    });
}
