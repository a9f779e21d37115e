//! How certificates and keys are written: as PEM in files, and as short digests in messages.

pub fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub fn short_digest(bytes: &[u8]) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..8])
}

pub fn pem(label: &str, der: &[u8]) -> String {
    use base64::Engine;
    let lines = der.chunks(48).map(|line| base64::prelude::BASE64_STANDARD.encode(line));
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", planner::text::joined(lines, "\n"))
}
