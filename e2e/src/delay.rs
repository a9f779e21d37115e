//! Distance for a bare machine: its Ethernet frames take a detour through this process.
//! That needs no netem in the kernel.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::{if_indextoname, if_nametoindex};

use crate::machine::Machine;
use crate::network::{BRIDGE, ip};

/// Dropping it leaves the machine unplugged.
pub struct Delay {
    /// In microseconds.
    each_way: Arc<AtomicU64>,
}

impl Delay {
    pub async fn insert(machine: &Machine, each_way: Duration) -> Result<Self> {
        let link: serde_json::Value = serde_json::from_str(&machine.sh("ip -json link show eth0").await?)?;
        let port = link[0]["link_index"].as_u64().context("eth0 has no peer")?;
        let port = if_indextoname(port.try_into()?)?.into_string()?;
        let detour = format!("delay{}", machine.address().octets()[3]);
        // Off the bridge, these two would answer ARP for the lab's own address.
        ip(&format!("link set {port} nomaster arp off"))?;
        ip(&format!("link add {detour} arp off up type veth peer name {detour}b"))?;
        ip(&format!("link set {detour}b master {BRIDGE} up"))?;

        let (near, far) = (packet_socket(&port)?, packet_socket(&detour)?);
        let each_way = Arc::new(AtomicU64::new(each_way.as_micros().try_into()?));
        for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            let (queue, due) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
            let alive = Arc::downgrade(&each_way);
            std::thread::spawn(move || {
                let mut frame = vec![0; 1 << 17];
                while let Some(each_way) =
                    alive.upgrade().map(|it| Duration::from_micros(it.load(Ordering::Relaxed)))
                {
                    if let Ok(length) = from.read(&mut frame) {
                        // A full queue drops frames, as a router does.
                        let _ = queue.try_send((Instant::now() + each_way, frame[..length].to_vec()));
                    }
                }
            });
            std::thread::spawn(move || {
                for (time, frame) in due {
                    std::thread::sleep(time - Instant::now());
                    let _ = to.write(&frame);
                }
            });
        }
        Ok(Self { each_way })
    }

    /// Frames still take the detour, but no longer wait.
    pub fn end(&self) {
        self.each_way.store(0, Ordering::Relaxed);
    }
}

/// Reads the frames that arrive on `interface`, and sends frames out of it.
fn packet_socket(interface: &str) -> Result<File> {
    // SAFETY: the new descriptor has no other owner.
    let socket = unsafe {
        File::from_raw_fd(Errno::result(libc::socket(
            libc::AF_PACKET,
            libc::SOCK_RAW | libc::SOCK_CLOEXEC,
            0,
        ))?)
    };
    // This header carries the checksum and segmentation work that veth leaves undone.
    set_option(&socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1)?;
    set_option(&socket, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(32 << 20))?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVTIMEO, &libc::timeval { tv_sec: 1, tv_usec: 0 })?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: if_nametoindex(interface)?.try_into()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer and the length are those of `address`.
    Errno::result(unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
    })?;
    Ok(socket)
}

fn set_option<T>(socket: &File, level: i32, name: i32, value: &T) -> nix::Result<()> {
    let pointer = std::ptr::from_ref(value).cast();
    // SAFETY: the pointer and the length are those of `value`.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, pointer, size_of::<T>() as u32)
    })
    .map(drop)
}
