//! Small servers around the registries: a link that breaks, a proxy and a token service.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;

use super::site::{REMOTE, Site};

type Serve = dyn Fn(TcpStream) -> io::Result<()> + Send + Sync;

fn listen(site: &Site, address: &str, serve: Arc<Serve>) -> Result<()> {
    site.on_network(|| {
        let listener = TcpListener::bind(address)?;
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(client));
            }
        });
        Ok(())
    })
}

/// Passes on at most `limit` bytes of the server's answers.
fn relay(mut client: TcpStream, server: &str, limit: u64) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
    let copied = io::copy(&mut server.take(limit), &mut client);
    client.shutdown(Shutdown::Both).and(copied.map(drop))
}

fn read_head(client: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(client).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

/// Ends each connection to `server` after `limit` bytes.
pub fn breaking_link(site: &Site, address: &str, server: &'static str, limit: u64) -> Result<()> {
    listen(site, address, Arc::new(move |client| relay(client, server, limit)))
}

/// An HTTP proxy for which `REMOTE` is `server`, and which reaches nothing else.
pub fn proxy(site: &Site, address: &str, server: &'static str) -> Result<()> {
    let serve = move |mut client: TcpStream| {
        if read_head(&client).first() != Some(&format!("CONNECT {REMOTE}:443 HTTP/1.1")) {
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n");
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        relay(client, server, u64::MAX)
    };
    listen(site, address, Arc::new(serve))
}

/// Gives `for_ann` to ann with her password, and `for_anybody` to a client without a login.
pub fn token_service(
    site: &Site,
    address: &str,
    for_ann: String,
    for_anybody: String,
) -> Result<()> {
    let serve = move |mut client: TcpStream| {
        let head = read_head(&client);
        let (status, token) = match head.iter().find_map(|it| it.strip_prefix("authorization: ")) {
            Some("Basic YW5uOnNlY3JldA==") => ("200 OK", for_ann.as_str()),
            Some(_) => ("401 Unauthorized", ""),
            None => ("200 OK", for_anybody.as_str()),
        };
        write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{{\"token\": \"{token}\"}}")
    };
    listen(site, address, Arc::new(serve))
}
