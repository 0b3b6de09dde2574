//! Replaces the `:authority` of kubelet's requests before the HTTP/2 server reads them.
//!
//! When kubelet's plugin manager calls a new socket, it sends the socket's escaped path as the
//! authority. That is not a host name, so the server would reset the stream, and the driver would
//! never be registered.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER: usize = 9;
const HEADERS: u8 = 1;
/// With either flag, the header block does not begin the payload. kubelet sets neither.
const PADDED_OR_PRIORITY: u8 = 0x28;
/// The index of `:authority` in HPACK's static table.
const AUTHORITY: usize = 1;
/// An HPACK string of one letter. It must be no longer than what it replaces, or the server would
/// evict entries from its dynamic table that the client still refers to.
const REPLACEMENT: &[u8] = b"\x01k";

/// A connection whose reader sees a valid authority in each request.
pub struct Connection {
    stream: UnixStream,
    has_preface: bool,
    /// Bytes that do not yet make a whole frame.
    received: Vec<u8>,
    /// What the reader has yet to take of the last whole frame.
    unread: Vec<u8>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, has_preface: false, received: Vec::new(), unread: Vec::new() }
    }

    /// Takes the preface or the next frame, once all of it has arrived.
    fn next_frame(&mut self) -> Option<Vec<u8>> {
        let length = if self.has_preface {
            let &[high, middle, low] = self.received.first_chunk()?;
            FRAME_HEADER + u32::from_be_bytes([0, high, middle, low]) as usize
        } else {
            PREFACE.len()
        };
        if self.received.len() < length {
            return None;
        }
        let mut frame = Vec::from_iter(self.received.drain(..length));
        if self.has_preface {
            replace_authority(&mut frame);
        }
        self.has_preface = true;
        Some(frame)
    }
}

fn replace_authority(frame: &mut Vec<u8>) {
    if frame[3] != HEADERS || frame[4] & PADDED_OR_PRIORITY != 0 {
        return;
    }
    if let Some(value) = find_authority(frame)
        && value.len() >= REPLACEMENT.len()
    {
        frame.splice(value, REPLACEMENT.iter().copied());
        let length = (frame.len() - FRAME_HEADER) as u32;
        frame[..3].copy_from_slice(&length.to_be_bytes()[1..]);
    }
}

/// Returns where a HEADERS frame spells out the authority. The fields are in RFC 7541, section 6.
fn find_authority(frame: &[u8]) -> Option<Range<usize>> {
    let mut at = FRAME_HEADER;
    loop {
        let (index_bits, is_literal) = match frame.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            // The dynamic table's new size.
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = integer(frame, &mut at, index_bits)?;
        if is_literal {
            if index == 0 {
                string(frame, &mut at)?;
            }
            let value = string(frame, &mut at)?;
            if index == AUTHORITY {
                return Some(value);
            }
        }
    }
}

/// Reads an integer that begins in the low `bits` of a byte.
fn integer(frame: &[u8], at: &mut usize, bits: u32) -> Option<usize> {
    let mut next = || frame.get(*at).map(|&byte| usize::from(byte)).inspect(|_| *at += 1);
    let full = (1 << bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Skips a string, and returns the bytes that it takes together with its length.
fn string(frame: &[u8], at: &mut usize) -> Option<Range<usize>> {
    let start = *at;
    let length = integer(frame, at, 7)?;
    *at += length;
    (*at <= frame.len()).then_some(start..*at)
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            if let Some(frame) = self.next_frame() {
                self.unread = frame;
                break;
            }
            let mut bytes = [0; 4096];
            let mut input = ReadBuf::new(&mut bytes);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut input))?;
            if input.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.received.extend(input.filled());
        }
        let count = self.unread.len().min(output.remaining());
        output.put_slice(self.unread.drain(..count).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::super::Server;
    use super::super::protocol::REGISTRY;
    use super::*;

    const DATA: u8 = 0;
    const RESET: u8 = 3;
    const SETTINGS: u8 = 4;
    const END_STREAM: u8 = 1;
    const END_HEADERS: u8 = 4;

    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
    }

    /// A field that joins the dynamic table, with a name from the static one.
    fn field(name: u8, value: &str) -> Vec<u8> {
        [&[0x40 | name, value.len() as u8], value.as_bytes()].concat()
    }

    fn get_info() -> Vec<u8> {
        let post_and_http = vec![0x83, 0x86];
        let path = field(4, "/pluginregistration.Registration/GetInfo");
        let authority = field(1, "%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fhostler-reg.sock");
        [post_and_http, path, authority, field(31, "application/grpc")].concat()
    }

    #[tokio::test]
    async fn server_answers_requests_whose_authority_is_the_path_of_its_socket() {
        let folder = tempfile::tempdir().unwrap();
        let registry = folder.path().join(REGISTRY);
        std::fs::create_dir(&registry).unwrap();
        let _server = Server::listen(folder.path(), tokio::sync::mpsc::channel(1).0).unwrap();
        let mut client = UnixStream::connect(registry.join("hostler-reg.sock")).await.unwrap();
        client.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()).await.unwrap();

        // The second request finds the same fields in the dynamic table.
        for (stream, fields) in [(1, get_info()), (3, vec![0x83, 0x86, 0xc0, 0xbf, 0xbe])] {
            let headers = frame(HEADERS, END_HEADERS, stream, &fields);
            for byte in [headers, frame(DATA, END_STREAM, stream, &[0; 5])].concat() {
                client.write_u8(byte).await.unwrap();
                tokio::task::yield_now().await;
            }
            loop {
                let mut header = [0; FRAME_HEADER];
                client.read_exact(&mut header).await.unwrap();
                let mut payload = vec![0; usize::from(u16::from_be_bytes([header[1], header[2]]))];
                client.read_exact(&mut payload).await.unwrap();
                assert_ne!((header[3], header[8]), (RESET, stream));
                if header[3] == DATA {
                    assert!(String::from_utf8_lossy(&payload).contains("DRAPlugin"));
                    break;
                }
            }
        }
    }

    #[test]
    fn long_fields_and_new_names_before_the_authority_are_kept() {
        let before = [&[0x3f, 0xe1, 0x1f, 0x00, 0x01, b'a', 0x7f, 0x49][..], &[0x41; 200]].concat();
        let mut changed = frame(HEADERS, 0, 1, &[before.clone(), field(1, "/a/b")].concat());
        replace_authority(&mut changed);
        assert_eq!(changed, frame(HEADERS, 0, 1, &[before, field(1, "k")].concat()));
    }

    #[test]
    fn data_and_broken_headers_are_left_for_the_server_to_judge() {
        for original in [
            frame(DATA, 0, 1, &get_info()),
            frame(HEADERS, 0, 1, &get_info()[..60]),
            frame(HEADERS, 0, 1, &[0xff; 40]),
            frame(HEADERS, 0, 1, &[]),
        ] {
            let mut changed = original.clone();
            replace_authority(&mut changed);
            assert_eq!(changed, original);
        }
    }

    #[test]
    fn fuzzing_the_headers_leaves_a_whole_frame_that_is_no_longer() {
        let long = [&[0x3f, 0xe1, 0x1f, 0x00, 0x01, b'a', 0x7f, 0x49][..], &[0x41; 200]].concat();
        let examples = [get_info(), [long, field(1, "/a/b")].concat()];
        hostler_test_support::fuzz::run(&examples, |mutant| {
            let original = frame(HEADERS, END_HEADERS, 1, &mutant.bytes);
            let mut changed = original.clone();
            replace_authority(&mut changed);
            assert!(changed.len() <= original.len());
            assert_eq!(changed, frame(HEADERS, END_HEADERS, 1, &changed[FRAME_HEADER..]));
            assert!(
                changed == original || changed[find_authority(&changed).unwrap()] == *REPLACEMENT
            );
            changed != original
        });
    }
}
