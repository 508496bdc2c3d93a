//! Settings of the whole process that only system calls can make.

use std::io;

/// Ignores SIGHUP, here and in the programs that this process starts. A handler that is installed later replaces this.
pub fn ignore_sighup() {
    // SAFETY: No handler is installed, so no code runs in the signal's context.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

/// Moves this process, and all that it starts later, into a new network namespace that has only a loopback
/// interface. Open sockets and Unix sockets with a path keep working. The process must not have a second thread yet.
#[cfg(target_os = "linux")]
pub fn enter_network_namespace() -> io::Result<()> {
    // A privileged process needs no user namespace, and would lose its access to other users' files in one.
    if unshare(libc::CLONE_NEWNET).is_err() {
        // SAFETY: Neither call takes an argument or can fail.
        let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
        unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    bring_loopback_up()
}

#[cfg(not(target_os = "linux"))]
pub fn enter_network_namespace() -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux has network namespaces"))
}

#[cfg(target_os = "linux")]
fn unshare(flags: libc::c_int) -> io::Result<()> {
    // SAFETY: The call takes no pointer, and these flags leave memory and file descriptors as they are.
    check_errno(unsafe { libc::unshare(flags) })
}

#[cfg(target_os = "linux")]
fn bring_loopback_up() -> io::Result<()> {
    use std::os::fd::AsRawFd;

    // Any socket of the namespace can carry the request.
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: All zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: This request takes an `ifreq`, which outlives the call.
    check_errno(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}

#[cfg(target_os = "linux")]
fn check_errno(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
