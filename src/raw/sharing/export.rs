//! Handing a block's pages to another process of the same user, over a Unix socket.
//!
//! A request is a block's address and id. The reply has one message for each of its pages: the page's
//! descriptor, with the start of the block's first page, the end of its last, and this page's length.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use bytemuck::{bytes_of, bytes_of_mut};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::backend::cuda::{Context, FILE_DESCRIPTOR};
use crate::error::Result;

/// Only a process that is stopped, or the forked child of one that has gone, takes this long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A random name for a process's socket.
pub(super) type Token = [u64; 2];

/// The context and the length of the live block with an address and an id.
pub(super) type Find = fn(usize, u64) -> Option<(&'static Context, usize)>;

/// One page of a reply.
pub(super) struct Page {
    pub file: OwnedFd,
    pub len: usize,
    /// The addresses that all the pages have in the exporter.
    pub run: std::ops::Range<usize>,
}

fn address_of([high, low]: Token) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("stratapool-{high:016x}{low:016x}"))
}

/// Any user can reach a socket that has no file.
fn prepare(socket: UnixStream) -> io::Result<UnixStream> {
    if sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    Ok(socket)
}

/// Starts a server.
pub(super) fn listen(find: Find) -> io::Result<Token> {
    let mut token = Token::default();
    getrandom(bytes_of_mut(&mut token), GetRandomFlags::empty())?;
    let listener = UnixListener::bind_addr(&address_of(token)?)?;
    let serve = move || {
        for socket in listener.incoming() {
            // It may be that the process has no descriptor to spare just now.
            let socket = socket.inspect_err(|_| std::thread::sleep(Duration::from_millis(10)));
            _ = socket.and_then(prepare).and_then(|socket| reply(socket, find));
        }
    };
    std::thread::Builder::new().name("stratapool-ipc".into()).spawn(serve)?;
    Ok(token)
}

fn reply(mut socket: UnixStream, find: Find) -> io::Result<()> {
    let mut request = [0_usize; 2];
    socket.read_exact(bytes_of_mut(&mut request))?;
    let [address, id] = request;
    let (context, len) = find(address, id as u64).ok_or(io::ErrorKind::NotFound)?;
    let page_at = |address| page_at(context, address).map_err(io::Error::other);
    let (start, end) = (page_at(address)?.start, page_at(address + len - 1)?.end);
    let mut next = start;
    while next < end {
        let (page, file) = (page_at(next)?, export(context, next).map_err(io::Error::other)?);
        let (files, mut space) =
            ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let message = [start, end, page.len()];
        let message = [IoSlice::new(bytes_of(&message))];
        rustix::io::retry_on_intr(|| {
            sendmsg(&socket, &message, &mut control, SendFlags::NOSIGNAL)
        })?;
        next = page.end;
    }
    Ok(())
}

/// The addresses of the page, or the segment, that holds `address`.
pub(crate) fn page_at(context: &Context, address: usize) -> Result<std::ops::Range<usize>> {
    let (_entered, mut start, mut len) = (context.enter()?, 0, 0);
    // SAFETY: it only writes the range.
    unsafe { context.api.cuMemGetAddressRange_v2(&mut start, &mut len, address) }?;
    Ok(start..start + len)
}

fn export(context: &Context, address: usize) -> Result<OwnedFd> {
    let (api, _entered, mut page, mut file) = (context.api, context.enter()?, 0, -1);
    // SAFETY: the reference to the page is given back, and the new descriptor is nobody else's.
    unsafe {
        api.cuMemRetainAllocationHandle(&mut page, address)?;
        let exported = api.cuMemExportToShareableHandle(&mut file, page, FILE_DESCRIPTOR, 0);
        let file = exported.map(|()| OwnedFd::from_raw_fd(file));
        api.cuMemRelease(page).and(file)
    }
}

/// Asks a process for a block. Each call of the result gives the next page.
pub(super) fn request(
    token: Token,
    address: usize,
    id: u64,
) -> io::Result<impl FnMut() -> io::Result<Page>> {
    let mut socket = prepare(UnixStream::connect_addr(&address_of(token)?)?)?;
    socket.write_all(bytes_of(&[address, id as usize]))?;
    Ok(move || {
        let (mut message, mut space) =
            ([0_usize; 3], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let parts = &mut [IoSliceMut::new(bytes_of_mut(&mut message))];
            recvmsg(&socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let file = file.filter(|_| received.bytes == size_of_val(&message));
        let [start, end, len] = message;
        Ok(Page { file: file.ok_or(io::ErrorKind::UnexpectedEof)?, len, run: start..end })
    })
}
