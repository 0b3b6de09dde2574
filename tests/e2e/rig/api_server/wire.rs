//! HTTP with one request to a connection.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

pub struct Request {
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, String>,
    pub token: Option<String>,
    pub body: Value,
}

impl Request {
    pub fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let header = |name: &str| {
            let mut headers = head.iter().filter_map(|line| line.split_once(": "));
            headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let mut body = vec![0; header("content-length").map_or(0, |it| it.parse().unwrap())];
        reader.read_exact(&mut body).ok()?;
        let mut words = head.first()?.split(' ');
        let (method, target) = (words.next()?, words.next()?);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let decode = |value: &str| value.replace("%3D", "=").replace("%2C", ",");
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        Some(Self {
            method: method.into(),
            path: path.into(),
            query: pairs.map(|(name, value)| (name.into(), decode(value))).collect(),
            token: header("authorization")
                .and_then(|it| it.strip_prefix("Bearer "))
                .map(String::from),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        })
    }
}

pub fn respond(stream: &mut TcpStream, status: u16, body: &Value) -> Option<()> {
    let (body, pause) = (body.to_string(), if status == 429 { "Retry-After: 2\r\n" } else { "" });
    let head = format!("{pause}Connection: close\r\nContent-Length: {}", body.len());
    stream.write_all(format!("HTTP/1.1 {status} \r\n{head}\r\n\r\n{body}").as_bytes()).ok()
}

pub fn begin_stream(stream: &mut TcpStream) -> Option<()> {
    stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").ok()
}

pub fn end_stream(stream: &mut TcpStream) -> Option<()> {
    stream.write_all(b"0\r\n\r\n").ok()
}

/// Sends it in two chunks, since a chunk need not end where an event does.
pub fn send_event(stream: &mut TcpStream, event: &Value) -> Option<()> {
    let line = format!("{event}\n");
    let (start, rest) = line.split_at(10);
    let chunks = [start, rest].map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len()));
    stream.write_all(chunks.concat().as_bytes()).ok()
}
