//! Whether a key of an EncryptionConfiguration opens a stored value. The plain text goes nowhere.

use aes::cipher::block_padding::Pkcs7;
use aes::cipher::consts::U12;
use aes::cipher::{BlockDecryptMut, KeyIvInit};
use aes::{Aes128, Aes192, Aes256};
use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{AesGcm, KeyInit};
use crypto_secretbox::XSalsa20Poly1305;

use super::stored::{self, Encryption};

/// `path` is the value's key in etcd, which aesgcm authenticates.
pub fn opens(key: &[u8], path: &[u8], value: &[u8]) -> bool {
    let open = |encryption: Encryption| {
        let sealed = encryption.payload(value)?;
        match (encryption.provider.as_str(), key.len()) {
            ("aescbc", 16) => cbc::<cbc::Decryptor<Aes128>>(key, sealed),
            ("aescbc", 24) => cbc::<cbc::Decryptor<Aes192>>(key, sealed),
            ("aescbc", _) => cbc::<cbc::Decryptor<Aes256>>(key, sealed),
            ("aesgcm", 16) => aead::<AesGcm<Aes128, U12>>(key, sealed, 12, path),
            ("aesgcm", 24) => aead::<AesGcm<Aes192, U12>>(key, sealed, 12, path),
            ("aesgcm", _) => aead::<AesGcm<Aes256, U12>>(key, sealed, 12, path),
            ("secretbox", _) => aead::<XSalsa20Poly1305>(key, sealed, 24, b""),
            _ => None,
        }
    };
    // With aescbc a wrong key gives noise, and no error.
    Encryption::of(value).and_then(open).is_some_and(|plain| stored::type_of(&plain).is_some())
}

fn cbc<Cipher: KeyIvInit + BlockDecryptMut>(key: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (vector, blocks) = sealed.split_at_checked(16)?;
    let cipher = Cipher::new_from_slices(key, vector).ok()?;
    cipher.decrypt_padded_mut::<Pkcs7>(&mut blocks.to_vec()).ok().map(<[u8]>::to_vec)
}

fn aead<Cipher: KeyInit + Aead>(
    key: &[u8],
    sealed: &[u8],
    nonce_bytes: usize,
    aad: &[u8],
) -> Option<Vec<u8>> {
    let (nonce, msg) = sealed.split_at_checked(nonce_bytes)?;
    Cipher::new_from_slice(key).ok()?.decrypt(nonce.into(), Payload { msg, aad }).ok()
}
