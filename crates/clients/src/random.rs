//! Random bytes from the system.

use anyhow::{Context, Result};
use ring::rand::{SecureRandom, SystemRandom};

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).ok().context("the system gave no random numbers")?;
    Ok(bytes)
}
