//! An HTTP server on loopback that gives scripted answers, and records what it was asked.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone)]
pub struct Asked {
    /// The method and the target, such as `GET /v2/`.
    pub line: String,
    pub authorization: Option<String>,
    pub body: Vec<u8>,
}

pub enum Answer {
    /// Sends these bytes, and closes the connection.
    Bytes(Vec<u8>),
    /// Sends these bytes, and then nothing until the client leaves.
    Stall(Vec<u8>),
    /// Sends a body that never ends.
    Endless,
}

pub fn answer(status: u16, headers: &[&str], body: impl AsRef<[u8]>) -> Answer {
    let body = body.as_ref();
    let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
    let framing = format!("Connection: close\r\nContent-Length: {}", body.len());
    Answer::Bytes(
        [format!("HTTP/1.1 {status} \r\n{headers}{framing}\r\n\r\n").as_bytes(), body].concat(),
    )
}

pub struct Server {
    pub address: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

impl Server {
    pub fn start(script: impl Fn(&Asked) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let asked = Arc::new(Mutex::new(Vec::new()));
        let record = asked.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = serve(stream, |asked| {
                    record.lock().unwrap().push(asked.clone());
                    script(asked)
                });
            }
        });
        Self { address, asked }
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().unwrap().clone()
    }
}

fn serve(mut stream: TcpStream, script: impl Fn(&Asked) -> Answer) -> io::Result<()> {
    let mut reader = BufReader::new(stream.try_clone()?);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).map(String::from);
    let mut body = vec![0; header("content-length: ").map_or(0, |it| it.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let line = head[0].trim_end_matches(" HTTP/1.1").into();
    match script(&Asked { line, authorization: header("authorization: "), body }) {
        Answer::Bytes(bytes) => stream.write_all(&bytes),
        Answer::Stall(bytes) => stream.write_all(&bytes).and(reader.read(&mut [0]).map(drop)),
        Answer::Endless => {
            stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
            io::copy(&mut io::repeat(b' '), &mut stream).map(drop)
        }
    }
}
